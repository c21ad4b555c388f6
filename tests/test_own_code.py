"""A user's own class: its key holds all its source, and that very source is what runs."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from milbench.augment import Augmentation
from milbench.components import find, has_source
from milbench.options import declared_options

OWN = """
import importlib
from milbench.augment import Augmentation

class Own(Augmentation):
    def __init__(self):
        {late_import}
        self.answer = 10 * 1 + helper.VALUE
"""
LATE_IMPORTS = [
    "import helper",
    "from tools import helper",
    "helper = importlib.import_module('tools.helper')",
    "helper = __import__('hel' + 'per')",
]


@pytest.fixture
def write(tmp_path):
    def files(late_import, value=1):
        (tmp_path / "tools").mkdir(exist_ok=True)
        (tmp_path / "own.py").write_text(OWN.format(late_import=late_import))
        (tmp_path / "tools/__init__.py").touch()
        (tmp_path / "tools/helper.py").write_text("from .deep import VALUE")
        for name in ("helper.py", "tools/deep.py"):
            (tmp_path / name).write_text(f"VALUE = {value}")

    return files


@pytest.mark.parametrize("late_import", LATE_IMPORTS)
def test_a_helper_that_is_imported_late_counts(tmp_path, write, late_import):
    write(late_import)
    first = find("own:Own", Augmentation, tmp_path)
    write(late_import, value=2)
    second = find("own:Own", Augmentation, tmp_path)
    assert first.identity != second.identity
    assert [each.build().answer for each in (first, second, first)] == [11, 12, 11]


def test_a_file_that_is_not_imported_does_not_count(tmp_path, write):
    write("import helper")
    before = find("own:Own", Augmentation, tmp_path).identity
    (tmp_path / "tools/deep.py").write_text("VALUE = 5")
    assert find("own:Own", Augmentation, tmp_path).identity == before


def test_a_worker_runs_what_was_hashed(tmp_path, write):
    write("from tools import helper")
    sent = pickle.dumps(find("own:Own", Augmentation, tmp_path))
    write("raise SystemExit('edited')", value=2)
    worker = "import pickle, sys; print(pickle.load(sys.stdin.buffer).build().answer)"
    done = subprocess.run([sys.executable, "-c", worker], input=sent, capture_output=True)
    assert done.stdout == b"11\n", done.stderr


def test_helpers_count_on_the_python_path_too(tmp_path, write, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write("import helper")
    first = find("own:Own", Augmentation, tmp_path / "study")
    write("import helper", value=2)
    assert not has_source(find("own:Own", Augmentation, tmp_path / "study"), first.source_digest)


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
def test_annotations_may_name_what_only_a_type_checker_imports(tmp_path, future):
    (tmp_path / "typed.py").write_text(f"""{future}
from typing import TYPE_CHECKING
from milbench.augment import Augmentation
if TYPE_CHECKING:
    from pathlib import Path
    from torch import Tensor

class Typed(Augmentation):
    def __init__(self, *, prior: Tensor | None = None, k: int = 1, file: Path | None = None): ...
""")
    options = declared_options(find("typed:Typed", Augmentation, tmp_path).type)
    assert (options["k"].type, options["file"].type) == (int, Path | None)
    assert options["prior"].default is None
