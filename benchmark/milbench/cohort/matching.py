"""Holds a table's rows against the files in a folder."""

import polars as pl

from milbench.cohort import files
from milbench.cohort.dataset import Dataset
from milbench.cohort.listing import Listing
from milbench.errors import Problems, count, some


def with_files(
    listing: Listing, on_disk: files.Files, dataset: Dataset, problems: Problems, notices: list[str]
) -> pl.DataFrame:
    rows = listing.slides
    if spare := sorted(on_disk.keys() - listing.patients.keys()):
        notices.append(
            f"Not in the table, and not used: {count(len(spare), 'file')} ({some(spare, 5)})."
        )
    with problems.gather():
        files.check_one_each(on_disk, rows["slide_id"])
    has_file = pl.col("slide_id").is_in(list(on_disk))
    lacking = rows.filter(~has_file)
    skips = dataset.missing == "skip" and len(lacking) < len(rows)
    unread = {}
    if dataset.slides and len(lacking):
        unread = files.unread_slides(dataset.slides, lacking["slide_id"])
    if unread and skips:
        notices.append(
            f"Left out: {count(len(unread), 'slide')}. {files.not_read(unread.values())}"
        )
    elif unread:
        problems.add(
            f"{count(len(unread), 'slide')} cannot be used. {files.not_read(unread.values())} "
            "`missing: skip` leaves them out."
        )
    absent = lacking.filter(~pl.col("slide_id").is_in(list(unread)))["written", "row"].rows()
    named = some(f"{slide} (row {row})" for slide, row in absent)
    if absent and skips:
        notices.append(f"Left out for having no file: {count(len(absent), 'slide')}: {named}.")
    elif absent:
        series = any(on_disk[name][0].is_dir() for name in spare)
        problems.add(
            f"{listing.table.path.name} has {count(len(absent), 'row')} without a file in "
            f"{dataset.slides or dataset.features}: {named}. "
            + (f"Files without a row: {some(spare, 5)}. " if spare else "")
            + ("A folder of .dcm files is one slide. " if series else "")
            + ("Correct the ids" + ", or set `missing: skip`" * (len(absent) < len(rows)) + ".")
        )
    return rows.filter(has_file) if skips else rows
