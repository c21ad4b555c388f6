"""Reads splits in the form of an output folder's `splits.csv`."""

from pathlib import Path

from milbench.cohort.cohort import Cohort
from milbench.cohort.dataset import SLIDE_COLUMNS
from milbench.cohort.files import slide_id
from milbench.cohort.tables import read_table
from milbench.errors import Problems, some

PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "tune"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read_split_file(path: Path, dataset: str, cohort: Cohort) -> dict[str, dict[str, str]]:
    """The part of each slide in each of this dataset's splits."""
    table = read_table(path, SLIDE_COLUMNS)
    rows = table.select(
        dataset=table.find(["dataset"]),
        split=table.require(["split", "fold"]),
        slide_id=table.require(SLIDE_COLUMNS),
        part=table.require(["part"]),
    )
    splits: dict[str, dict[str, str]] = {}
    faults: dict[str, list[str]] = {}
    for row, owner, split, listed, named_part in rows.rows():
        slide, part = slide_id(listed), PARTS.get(named_part.casefold())
        if owner not in (None, dataset) or slide in cohort.left_out:
            continue
        if slide not in cohort.files:
            fault = "slides that are not in the label table"
        elif part is None or not split:
            fault = "rows without a split, or whose part is not train, val or test"
        elif splits.setdefault(split, {}).setdefault(slide, part) != part:
            fault = "slides in two parts of one split"
        else:
            continue
        faults.setdefault(fault, []).append(f"{slide} (row {row})")

    problems = Problems()
    for fault, places in faults.items():
        problems.add(f"{path.name} has {fault}: {some(places)}. Correct or remove those rows.")
    if not splits and not faults:
        problems.add(f"{path.name} has no rows for this dataset. Check its `dataset` column.")
    problems.refuse_if_any()
    return dict(sorted(splits.items(), key=lambda item: (len(item[0]), item[0])))
