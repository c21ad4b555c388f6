"""Refuses a cohort whose table or ids show people that its splits would divide."""

import re
from collections.abc import Mapping

import polars as pl

from milbench.cohort.barcodes import patient_in
from milbench.cohort.grouping import BY_CHANCE, Grouping, defines_label, of_one_label, stems
from milbench.cohort.patient_columns import (
    ID_NAME,
    describes_slides,
    is_case,
    is_usual,
    names_people,
)
from milbench.cohort.tables import mapped
from milbench.errors import Refusal, count, some

PERSON_STEM = r"(?i)^(p|pt|pat|patient|case|subj|subject|participant|donor)[\W_]?\d+$"
DATE = r"^\d{1,4}[-/. ](\d\d?|[[:alpha:]]{3,9})[-/. ](\d\d|\d{4})([ tT]\d\d?:.*)?$"
LEAK = "A patient on both sides of a split makes scores too high."

OtherColumns = Mapping[str, pl.Series]
"""The table's other columns, with a cell for each row."""


def by_column(rows: pl.DataFrame, cells: pl.Series) -> Grouping:
    return Grouping.of(rows["patient_id"], rows["folded"], cells)


def check_ungrouped(rows: pl.DataFrame, columns: OtherColumns) -> None:
    """For slides that are about to count as a patient each."""
    groupings = {name: by_column(rows, cells) for name, cells in _possible(columns).items()}
    for name, grouping in groupings.items():
        if names_people(name) and (grouping.joins_units or 2 < grouping.groups < grouping.size):
            raise _unnamed(f"the column '{name}'", grouping, _naming(name))
    if (column := _likeliest(groupings)) is not None:
        raise _unnamed(f"the column '{column}'", groupings[column], _naming(column))

    parts = {p: cut for p, cut in stems(rows["slide_id"]) if not _describes_slides(cut)}
    groupings = {pattern: by_column(rows, cut) for pattern, cut in parts.items()}
    named = (
        pattern
        for pattern, cut in parts.items()
        if groupings[pattern].has_many_small_groups and cut.str.contains(PERSON_STEM).all()
    )
    if pattern := of_one_label(groupings) or next(named, None):
        raise _unnamed("a part of the ids", groupings[pattern], f"patient_pattern: '{pattern}'")
    barcodes = by_column(rows, rows.select(mapped("slide_id", patient_in)).to_series())
    if barcodes.groups < barcodes.size:
        raise _unnamed("the barcode in the ids", barcodes, "patient_pattern: '(?i)(TCGA.{8})'")


def check_pattern(rows: pl.DataFrame, columns: OtherColumns) -> None:
    for name, grouping in _of_people(rows, columns).items():
        if grouping.joins_units:
            raise Refusal(
                f"patient_pattern divides what the column '{name}' calls one patient: "
                f"{_examples(grouping)}. Correct the pattern, or replace it with "
                f"`{_naming(name)}`. If that column does not name people, rename it."
            )
    _check_other_columns(rows, columns)


def check_columns(rows: pl.DataFrame, columns: OtherColumns, named: bool) -> None:
    """For patients from one of the columns. `named` is whether the study chose it."""
    groupings = _of_people(rows, columns)
    for name, grouping in groupings.items():
        if is_coarser(grouping) and (not named or grouping.chance() < BY_CHANCE):
            raise _divided(name, grouping)
    if not named and all(map(is_case, groupings)):  # a patient may have several cases
        _check_other_columns(rows, columns)


def _of_people(rows: pl.DataFrame, columns: OtherColumns) -> dict[str, Grouping]:
    return {n: by_column(rows, columns[n]) for n in columns if is_usual(n) or names_people(n)}


def _check_other_columns(rows: pl.DataFrame, columns: OtherColumns) -> None:
    """Refuses any that joins the patients into many small groups of one label."""
    if rows.select(mapped("slide_id", patient_in)).to_series().has_nulls():
        groupings = {name: by_column(rows, cells) for name, cells in _possible(columns).items()}
        if (name := _likeliest(groupings)) is not None:
            raise _divided(name, groupings[name])


def _likeliest(groupings: dict[str, Grouping]) -> str | None:
    ids_first = sorted(groupings.items(), key=lambda item: not ID_NAME.search(item[0]))
    return of_one_label({n: g for n, g in ids_first if ID_NAME.search(n) or not defines_label(g)})


def is_coarser(grouping: Grouping) -> bool:
    return grouping.is_nested and grouping.joins_units


def possible_names(rows: pl.DataFrame, columns: OtherColumns) -> pl.DataFrame:
    """Each `name` by which another dataset may know a `patient_id`.

    It is `likely` if it is a code from a column of people.
    """
    text = pl.col("group").str
    # Plain numbers and words recur in any two cohorts.
    is_code = text.contains(r"\d") & text.contains("[a-z]") & (text.len_chars() > 2)
    people = [grouping.members for grouping in _of_people(rows, columns).values()]
    found = [by_column(rows, rows[name]).members for name in ("patient_id", "slide_id")]
    parts = (cut for _, cut in stems(rows["slide_id"], beginnings_only=True))
    for cells in (*_possible(columns).values(), *parts):
        grouping = by_column(rows, cells)
        if grouping.has_many_small_groups or grouping.groups == grouping.size:
            found += [] if _describes_slides(cells) else [grouping.members.filter(is_code)]
    names = pl.concat(
        [
            *(members.with_columns(likely=is_code) for members in people),
            *(members.with_columns(likely=False) for members in found),
        ]
    )
    return names.select("likely", patient_id="unit", name="group").unique()


def _possible(columns: OtherColumns) -> OtherColumns:
    """Less those that say what a slide is, or how it was made."""
    return {
        name: cells
        for name, cells in columns.items()
        if names_people(name)
        or (
            cells.n_unique() >= min(3, len(cells))
            and not describes_slides(name)
            and not cells.filter(cells != "").str.contains(DATE).all()
        )
    }


def _describes_slides(parts: pl.Series) -> bool:
    """As `batch07` does."""
    words = set(parts.str.replace_all(r"[\W\d_]", ""))
    return len(words) == 1 and describes_slides(words.pop())


def _unnamed(source: str, grouping: Grouping, remedy: str) -> Refusal:
    return Refusal(
        f"no patient is named, but {source} puts {count(grouping.size, 'slide')} into "
        f"{count(grouping.groups, 'group')} that look like patients: {_examples(grouping)}. {LEAK} "
        f"Write `{remedy}`, or name the patients another way; or, if no patient has two slides, "
        "write `columns: {patient: none}`."
    )


def _divided(column: str, grouping: Grouping) -> Refusal:
    return Refusal(
        f"its table may name its patients in '{column}', which joins some of those that it was "
        f"about to tell apart: {_examples(grouping)}. {LEAK} Write `{_naming(column)}`. If that "
        "column does not name people, name the one that does, and failing that remove it."
    )


def _naming(column: str) -> str:
    plain = re.fullmatch(r"[^\W\d][\w .]*", column)
    quoted = column if plain else "'{}'".format(column.replace("'", "''"))
    return f"columns: {{patient: {quoted}}}"


def _examples(grouping: Grouping) -> str:
    groups = grouping.members.group_by("group").agg(pl.col("unit").unique().sort())
    shared = groups.filter(pl.col("unit").list.len() > 1).sort("group")["unit"]
    return some((some(units, 3, " = ") for units in shared), 3, "; ")
