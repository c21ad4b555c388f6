import re

import polars as pl
import pytest

from helpers import REPOSITORY
from milbench.augment import Augmentation
from milbench.components import built_in
from milbench.models import Model
from milbench.reporting.citations import PAPERS
from milbench.reporting.latex import escaped, latex
from milbench.reporting.layout import side_by_side
from milbench.reporting.text import with_code


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("α ≥ 5 µm²", r"$\alpha$ $\geq$ 5 $\mu$m$^2$"),
        ("Δλ", r"$\Delta$$\lambda$"),
        ("Zürich--Łódź", r"Z\"{u}rich-{}-\L{}\'{o}d\'{z}"),
        ("癌", "{[}U+764C]"),
    ],
)
def test_latex_spells_out_what_is_not_ascii(text, expected):
    assert escaped(text) == expected


def test_no_character_reaches_latex_raw():
    cells = ["".join(map(chr, range(start, start + 64))) for start in range(0, 0x3000, 64)]
    assert latex(pl.DataFrame({"≥": cells})).isascii()


def test_a_wide_table_is_divided_evenly_and_keeps_its_names():
    table = pl.DataFrame({"model": ["a"]} | {f"metric {n}": ["0.123 ± 0.456"] for n in range(7)})
    first, second = side_by_side(table, 100)
    assert (first.columns, second.columns) == (table.columns[:5], ["model", *table.columns[5:]])


def test_backticks_become_code_and_nothing_else_becomes_markup():
    assert (
        with_code("Set `<b>`, for a`b`c<i>.") == "Set <code>&lt;b&gt;</code>, for a`b`c&lt;i&gt;."
    )


def test_citations_are_those_of_the_docs_and_cover_the_published_methods():
    docs = re.sub(
        r", (\w\., ?)+(\w\.,)? ?et al", " et al", (REPOSITORY / "docs/methods.md").read_text()
    )
    assert [paper for paper in PAPERS.values() if paper.full not in docs] == []
    for name, method in (built_in(Model) | built_in(Augmentation)).items():
        if year := re.search(r"\b20\d\d\)", method.__doc__.splitlines()[0]):
            assert f"{PAPERS[name].year})" == year[0]
