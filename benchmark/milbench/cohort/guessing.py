"""What a table's columns probably are, judged by their values and by a folder's files."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from milbench.cohort import files
from milbench.cohort.dataset import LABEL_COLUMNS, PATIENT_COLUMNS, SLIDE_COLUMNS
from milbench.cohort.hospitals import site_column
from milbench.cohort.labels import classes_in
from milbench.cohort.patient_columns import (
    ID_NAME,
    is_usual,
    likely_columns,
    names_people,
    people_beside_cases,
    usual_column,
)
from milbench.cohort.split_file import PARTS
from milbench.cohort.tables import Table, find_table, fold_column, lacks_header, read_table
from milbench.errors import Refusal
from milbench.slides.naming import PICTURE_SUFFIXES

MOST_CLASSES = 50
LABEL_NAME = re.compile(r"label|class|target|diagnos|subtype|oncotree|grade|stage|status", re.I)


@dataclass(frozen=True)
class Guess:
    kind: str
    """slides or features"""
    files: list[str]
    slide: str | None = None
    patient: str | None = None
    site: str | None = None
    split: str | None = None
    label: str | None = None
    """None if no column stands out."""
    labels: dict[str, list[str]] = field(default_factory=dict)
    """The columns that could be the label, likeliest first, with their classes."""


def guess_columns(path: Path, folder: Path) -> Guess:
    table = _read(path)
    columns = {name: table.cells(name) for name in table.header if table.header.count(name) == 1}
    columns.pop("", None)
    ids = {name: set(map(_bare, cells.unique())) for name, cells in columns.items()}
    contents = _contents(folder, path)
    usual = table.find(SLIDE_COLUMNS)
    matches = {
        (kind, name): (shared, name == usual)
        for kind, on_disk in contents.items()
        for name in ids
        if (shared := len(ids[name].intersection(map(files.bare_id, on_disk))))
    }
    kind, slide = max(matches, key=matches.__getitem__, default=(next(iter(contents)), None))
    on_disk = contents[kind]
    if slide is None:
        return Guess(kind, sorted(on_disk))

    present = set(map(files.bare_id, on_disk))
    if _bare(slide) in present - ids[slide] and not table.find(LABEL_COLUMNS):
        raise lacks_header(path, slide)

    # Only rows that have a file count: CAMELYON17's table has rows for patients too.
    names = columns.pop(slide)
    found = pl.Series([_bare(name) in present for name in names])
    columns = {name: cells.filter(found) for name, cells in columns.items()}
    patient = _patient(table, columns, names.filter(found))
    columns.pop(patient or "", None)
    site = site_column(table, columns)
    few = {
        name: list(classes_in(cells).values())
        for name, cells in columns.items()
        if name != site and cells.n_unique() <= MOST_CLASSES
    }
    splits = [name for name, values in few.items() if {v.casefold() for v in values} & {*PARTS}]
    ranks = {
        name: _rank(name, values)
        for name, values in few.items()
        if len(values) > 1 and name not in splits
    }
    order = sorted(ranks, key=ranks.__getitem__, reverse=True)
    alone = order and list(ranks.values()).count(ranks[order[0]]) == 1
    labels = {name: few[name] for name in order}
    split = next(iter(splits), None)
    return Guess(
        kind, sorted(on_disk), slide, patient, site, split, order[0] if alone else None, labels
    )


def _bare(cell: str) -> str:
    return files.bare_id(files.slide_id(cell))


def _read(path: Path) -> Table:
    with suppress(Refusal):
        return read_table(path, [*SLIDE_COLUMNS, *PATIENT_COLUMNS, *LABEL_COLUMNS])
    return find_table(path, any, "is empty. ")


def _contents(folder: Path, table: Path) -> dict[str, files.Files]:
    """The folder as slides and as features, the likelier first."""
    contents = {}
    with suppress(Refusal):
        contents["slides"] = files.slide_files(folder)
    with suppress(Refusal):
        contents["features"] = files.feature_files(folder, [table])
    if not contents:
        files.refuse_unread(folder)
        cause = "holds neither slides nor features" if folder.is_dir() else "does not exist"
        raise Refusal(f"the folder {folder} {cause}.")
    scans = (path for paths in contents.get("slides", {}).values() for path in paths)
    only_pictures = all(path.suffix.lower() in PICTURE_SUFFIXES for path in scans)
    return dict(sorted(contents.items(), reverse=not only_pictures))


def _patient(table: Table, columns: dict[str, pl.Series], slides: pl.Series) -> str | None:
    """By its name, or else because the slides' ids begin with its values."""
    usual = usual_column(table, columns)
    if usual and list(map(_bare, columns[usual])) != list(map(_bare, slides)):
        return usual
    grouping = [name for name, cells in columns.items() if 2 < cells.n_unique() < len(cells)]
    named = people_beside_cases(table, columns)
    named += [name for name in grouping if is_usual(name) or names_people(name)]
    named += filter(None, [usual])
    named += filter(ID_NAME.search, likely_columns(table, columns))
    leading = [
        name
        for name, cells in columns.items()
        if 3 < cells.n_unique() < len(cells)
        and all(cell and slide.startswith(cell) for slide, cell in zip(slides, cells, strict=True))
    ]
    return next(iter(named + leading), None)


def _rank(name: str, values: list[str]) -> tuple[bool, bool, bool]:
    words = not any(re.fullmatch(r"[-+\d.,e]+", value) for value in values)
    return fold_column(name) in LABEL_COLUMNS, bool(LABEL_NAME.search(name)), words
