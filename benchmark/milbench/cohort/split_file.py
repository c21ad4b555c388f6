"""Reads split files: an output folder's `splits.csv`, CLAM's, Patho-Bench's and torchmil's."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from milbench.cohort import pathobench
from milbench.cohort.dataset import PATIENT_COLUMNS, SLIDE_COLUMNS
from milbench.cohort.labels import fold_label
from milbench.cohort.tables import Table, read_table
from milbench.errors import Refusal, some

PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "tune"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
FLAGS = {"true": True, "1": True, "false": False, "0": False}
ID_COLUMNS = (*SLIDE_COLUMNS, *PATIENT_COLUMNS)
CLAM_FILE = re.compile(r"(splits_\d+)(_bool)?\.csv")

Listed = dict[str, list[tuple[str, str]]]
"""Each split's slides, as they are written, and their parts."""
Unit = Literal["slide", "patient"]
Entry = tuple[int, str, str, str]
"""Row, split, slide and part."""


def read_split_files(path: Path, dataset: str) -> tuple[Listed, Unit | None]:
    """The splits, and what their ids are of, if a header says."""
    splits = defaultdict(list)
    unit: Unit | None = None
    for file in _files(path):
        table, faulty = read_table(file, [*ID_COLUMNS, "train"]), []
        if table.find(ID_COLUMNS):
            unit = "slide" if table.find(SLIDE_COLUMNS) else "patient"
        for row, split, slide, part in _entries(table, dataset):
            if split and slide and fold_label(part) in PARTS:
                splits[split].append((slide, PARTS[fold_label(part)]))
            elif slide not in table.header:  # a repeated header is a pasted table
                faulty.append(row)
        if faulty:
            raise Refusal(
                f"{file.name} lacks a split or a slide, or has a part that is not train, val or "
                f"test, in row {some(dict.fromkeys(faulty))}. Correct or remove those rows."
            )
    if not splits:
        raise Refusal(f"{path.name} has no rows for this dataset. Check its `dataset` column.")
    return dict(sorted(splits.items(), key=lambda item: (len(item[0]), item[0]))), unit


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / pathobench.TABLE).is_file():
        return [path / pathobench.TABLE]
    # CLAM writes each split in two forms, and the lists are the one that it reads.
    named = filter(None, (CLAM_FILE.fullmatch(file.name) for file in path.iterdir()))
    if found := {match[1]: path / match[0] for match in sorted(named, key=lambda m: not m[2])}:
        return sorted(found.values())
    raise Refusal(
        f"the folder {path} holds neither CLAM's splits_0.csv nor Patho-Bench's "
        f"{pathobench.TABLE}. Name such a folder, or a file."
    )


def _entries(table: Table, dataset: str) -> Iterator[Entry]:
    if table.path.stem.endswith("_descriptor"):
        raise Refusal(f"{table.path.name} only counts a split's classes. Name its folder.")
    if folds := list(filter(pathobench.FOLD.fullmatch, table.header)):
        slides = table.require(ID_COLUMNS)
        for fold in folds:
            for row, slide, part in table.select(slide=slides, part=fold).rows():
                if fold_label(part) not in ("", "-1"):  # left out of a few-shot split
                    yield row, fold, slide, part
    elif table.find(["train"]) and table.find([name for name in PARTS if PARTS[name] != "train"]):
        yield from _clam_entries(table)
    else:
        part = table.require(["part", "split", "set"])
        rows = table.select(
            dataset=table.find(["dataset"]),
            split=table.find([name for name in ("split", "fold") if table.find([name]) != part]),
            slide=table.require(ID_COLUMNS),
            part=part,
        )
        for row, owner, split, slide, named in rows.rows():
            if owner in (None, dataset):
                yield row, "fixed" if split is None else split, slide, named


def _clam_entries(table: Table) -> Iterator[Entry]:
    """Three lists of slides side by side, or a slide per row with True under its part."""
    split = table.path.stem.removesuffix("_bool")
    parts = [column for column in table.header if fold_label(column) in PARTS]
    flagged = table.header[0] not in parts and all(
        fold_label(cell) in FLAGS for part in parts for cell in table.cells(part).unique()
    )
    slides = table.find(ID_COLUMNS) or table.header[0]
    for part in parts:
        for row, slide, cell in table.select(slide=slides, cell=part).rows():
            if FLAGS[fold_label(cell)] if flagged else cell not in ("", part):
                yield row, split, slide if flagged else cell, part
