"""Writes a study's splits as CLAM or Patho-Bench reads them."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Literal

import polars as pl
from ruamel.yaml import YAML

from milbench.cohort import pathobench
from milbench.cohort.tables import FORMULA_START
from milbench.errors import Refusal, count, describe, some, suggest
from milbench.pipeline.manifest import DatasetEntry, read_manifest
from milbench.pipeline.outcome import Outcome
from milbench.pipeline.terminal import Terminal
from milbench.storage import OutputFolder, refuse_url, write_text

PARTS = ("train", "val", "test")
Format = Literal["clam", "pathobench"]


def export_splits(output: Path, into: Path, format: Format, terminal: Terminal) -> Outcome:
    """A folder in `into` for each dataset that is trained on. Writes all files, or none."""
    if format not in WRITERS:
        raise Refusal(f"unknown format '{format}'. {suggest(format, WRITERS)}")
    refuse_url(into)
    texts: dict[Path, str] = {}
    rows: list[dict[str, str]] = []
    folders: set[str] = set()
    for name, dataset in read_manifest(OutputFolder(output.resolve())).datasets.items():
        if not any("train" in parts.values() for parts in dataset.splits.values()):
            continue
        folder = re.sub(r"[^\w-]+", "_", name) or "_"
        while folder.casefold() in folders:
            folder += "_"
        folders.add(folder.casefold())
        files = WRITERS[format](name, dataset)
        texts |= {into / folder / file: text for file, text in files.items()}
        rows += [
            {"dataset": name, "split": split, "number": str(number), "folder": str(into / folder)}
            for number, split in _numbered(dataset).items()
        ]
    _write(texts)
    table = pl.DataFrame(rows)
    for name, folder, splits in (
        table.group_by("dataset", "folder", maintain_order=True).len().rows()
    ):
        terminal.say(f"{name}: {count(splits, 'split')} in {folder}")
    return Outcome(table)


def _write(texts: dict[Path, str]) -> None:
    try:
        # A split left from another export would be read along with these.
        there = [
            path for folder in {path.parent for path in texts} for path in folder.glob("[!.]*")
        ]
        if taken := sorted(
            path for path in there if path not in texts or path.read_bytes() != texts[path].encode()
        ):
            raise Refusal(f"other files are in the way: {some(taken, 3)}. Choose another folder.")
        for path, text in texts.items():
            write_text(path, text)
    except OSError as error:
        raise Refusal(f"cannot write the splits ({describe(error)})") from error


def _clam(name: str, dataset: DatasetEntry) -> dict[str, str]:
    labels = [(who, slide, dataset.names[at]) for slide, (who, at, _) in dataset.slides.items()]
    files = {"labels.csv": _text(name, ["case_id", "slide_id", "label"], labels)}
    for number, split in _numbered(dataset).items():
        parts = dataset.splits[split]
        lists = ([slide for slide, at in parts.items() if at == part] for part in PARTS)
        rows = [(str(row), *cells) for row, cells in enumerate(zip_longest(*lists))]
        flags = [(slide, *(str(at == part) for part in PARTS)) for slide, at in parts.items()]
        files[f"splits_{number}.csv"] = _text(name, ["", *PARTS], rows)
        files[f"splits_{number}_bool.csv"] = _text(name, ["", *PARTS], flags)
    return files


def _pathobench(name: str, dataset: DatasetEntry) -> dict[str, str]:
    numbered = _numbered(dataset)
    order = [1, 0] if dataset.positive == 0 else list(range(len(dataset.classes)))  # 1 is positive
    order += [len(order)] * dataset.has_other
    folds = [dataset.splits[split] for split in numbered.values()]
    rows = [
        (patient, slide, str(order.index(label)), *(parts.get(slide, "-1") for parts in folds))
        for slide, (patient, label, _) in dataset.slides.items()
    ]
    header = ["case_id", "slide_id", "label", *(f"fold_{number}" for number in numbered)]
    config = {
        "datasets": [name],
        "task_col": "label",
        "extra_cols": [],
        "task_type": "classification",
        "metrics": ["macro-ovr-auc"],
        "label_dict": {code: dataset.names[label] for code, label in enumerate(order)},
        "sample_col": "case_id" if dataset.patient_bags else "slide_id",
        "num_samples": len(set(map(dataset.bag_of, dataset.slides))),
    }
    YAML().dump(config, stream := io.StringIO())
    return {pathobench.TABLE: _text(name, header, rows, "\t"), pathobench.CONFIG: stream.getvalue()}


WRITERS: dict[str, Callable[[str, DatasetEntry], dict[str, str]]] = {
    "clam": _clam,
    "pathobench": _pathobench,
}


def _numbered(dataset: DatasetEntry) -> dict[int, str]:
    """Splits keep the numbers that their names end in, if those tell them apart."""
    own = {int(end[0]): name for name in dataset.splits if (end := re.search(r"\d+$", name))}
    return own if len(own) == len(dataset.splits) else dict(enumerate(dataset.splits))


def _text(name: str, header: list[str], rows: Sequence[Sequence[str]], separator: str = ",") -> str:
    # An apostrophe would disarm these, but the other tool would then drop the slide unnoticed.
    cells = {cell for row in rows for cell in row if cell and not re.fullmatch(r"-\d+|[+-]", cell)}
    if formulas := sorted(cell for cell in cells if re.match(FORMULA_START, cell)):
        raise Refusal(
            f"dataset {name}: a spreadsheet would run {some(formulas, 5)} as a formula, and this "
            "format cannot mark a cell as text. Rename them, or share the output's splits.csv."
        )
    csv.writer(stream := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
        [header, *rows]
    )
    return stream.getvalue()
