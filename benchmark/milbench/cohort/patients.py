"""Finds each slide's patient, in the table's column or in its id."""

import re
from collections.abc import Iterable

import polars as pl

from milbench.cohort.barcodes import KNOWN_IDS, patient_in
from milbench.cohort.dataset import Dataset
from milbench.cohort.files import bare_id, slide_id
from milbench.cohort.grouping import BY_CHANCE, as_name
from milbench.cohort.labels import fold_label, listed, spellings
from milbench.cohort.patient_checks import (
    OtherColumns,
    by_column,
    check_columns,
    check_pattern,
    check_ungrouped,
    is_coarser,
)
from milbench.cohort.patient_columns import is_usual, says_none
from milbench.cohort.tables import mapped
from milbench.errors import Refusal, count, some

REMEDY = "Name them with `columns: {patient: ...}` or `patient_pattern`"


def extracted(pattern: str) -> pl.Expr:
    """What the pattern's first matching group, or else all of it, finds in each slide's id."""

    def find(name: str) -> str | None:
        match = re.search(pattern, name)
        return next(filter(None, match.groups() or [match[0]]), None) if match else None

    return mapped("slide_id", find)


def in_one_spelling(column: str = "patient_id") -> pl.Expr:
    """`p01` and `P01` are one patient, or one site: two would be a leak."""
    return pl.col(column).min().over(mapped(column, fold_label))


def check_spellings(patients: Iterable[str], table: str) -> list[str]:
    """`p1` is `P1`, which the notice says. But `01` and `1` may as well be two people."""
    alike = [ways for ways in spellings(patients) if as_name(ways[0])]
    if padded := [ways for ways in alike if len(set(map(_leading_zeros, ways))) > 1]:
        raise Refusal(
            f"{table} has patients whose ids differ only in leading zeros: {listed(padded)}. "
            "Write each person's id in one way, and give different people different numbers."
        )
    return [f"Taken for one patient: {listed(alike)}."] if alike else []


def _leading_zeros(text: str) -> int:
    return len(text) - len(text.lstrip("0"))


def with_patients(
    rows: pl.DataFrame, columns: OtherColumns, dataset: Dataset, table: str, notices: list[str]
) -> pl.DataFrame:
    """`rows` has one row for each slide. Its `patient_id` is null if the table has no patients.

    The column `assumed` is added: whether nothing says who the slide's patient is.
    """
    rows = rows.with_columns(assumed=False)
    if rows.is_empty():
        return rows
    if dataset.patient_pattern:
        rows = _from_pattern(rows, dataset.patient_pattern, columns, notices)
    elif not rows["patient_id"].has_nulls():
        rows = _coarsest(rows, columns, notices)
    given = not rows["patient_id"].has_nulls()
    if not given or _repeats_ids(rows):
        rows = _from_ids(rows, dataset, given, notices)
        if rows["assumed"].any() and not dataset.other_for:
            unknown = rows["assumed"]
            check_ungrouped(
                rows.filter(unknown), {n: c.filter(unknown) for n, c in columns.items()}
            )
        return rows

    blank = mapped("patient_id", as_name).is_null()
    if unnamed := rows.filter(blank, pl.col("patient_id") != pl.col("slide_id"))["row"].to_list():
        raise Refusal(f"{table} has no patient in row {some(unnamed)}. Fill it in.")
    if torn := _torn_barcodes(rows):
        raise Refusal(
            f"{table} gives different patients to slides whose ids name the same one: "
            f"{some(torn)}. Correct them, or use `patient_pattern`."
        )
    if not (dataset.patient_pattern or dataset.other_for):
        check_columns(rows, columns, named=bool(dataset.columns.patient))
    return rows


def _from_pattern(
    rows: pl.DataFrame, pattern: str, columns: OtherColumns, notices: list[str]
) -> pl.DataFrame:
    rows = rows.with_columns(patient_id=extracted(pattern))
    if unmatched := rows.filter(pl.col("patient_id").is_null())["slide_id"].to_list():
        raise Refusal(
            f"patient_pattern finds no patient in {count(len(unmatched), 'slide id')}: "
            f"{some(unmatched, 5)}. Correct the pattern."
        )
    notices += check_spellings(rows["patient_id"], "patient_pattern's result")
    rows = rows.with_columns(in_one_spelling())
    if torn := _torn_barcodes(rows):
        raise Refusal(
            f"patient_pattern divides slides whose ids name one patient: {some(torn)}. "
            "Correct the pattern; or remove it, and patients are read from the ids."
        )
    check_pattern(rows, columns)
    return rows


def _coarsest(rows: pl.DataFrame, columns: OtherColumns, notices: list[str]) -> pl.DataFrame:
    """Another column with a usual name counts instead, if it clearly has the people."""
    for name in filter(is_usual, columns):
        grouping = by_column(rows, columns[name])
        if _repeats_ids(rows):
            counts = grouping.joins_units or 2 < grouping.groups < grouping.size
        else:
            counts = is_coarser(grouping) and grouping.chance() < BY_CHANCE
        if counts:
            notices.append(f"Patients are read from '{name}', which groups the slides most widely.")
            cells = pl.when(mapped("cell", as_name).is_not_null()).then("cell")
            rows = rows.with_columns(cell=columns[name]).with_columns(cell=cells)
            own = pl.coalesce(pl.col("cell").min().over("patient_id"), "patient_id")
            rows = rows.with_columns(patient_id=own).drop("cell").with_columns(in_one_spelling())
    return rows


def _repeats_ids(rows: pl.DataFrame) -> bool:
    pairs = rows.select("patient_id", "slide_id").iter_rows()
    return all(bare_id(slide_id(patient)) == bare_id(slide) for patient, slide in pairs)


def _torn_barcodes(rows: pl.DataFrame) -> list[str]:
    known = rows.select("patient_id", name=mapped("slide_id", patient_in)).drop_nulls()
    torn = known.filter(pl.col("patient_id").n_unique().over(mapped("name", fold_label)) > 1)
    return torn["name"].unique().sort().to_list()


def _from_ids(
    rows: pl.DataFrame, dataset: Dataset, has_column: bool, notices: list[str]
) -> pl.DataFrame:
    """For a table that has no patients, or only repeats the slides' ids in their place."""
    rows = rows.with_columns(by_id=extracted(KNOWN_IDS)).with_columns(in_one_spelling("by_id"))
    known = rows["by_id"].drop_nulls()
    cause = (
        "The patients only repeat the slides' ids" if has_column else "There is NO PATIENT COLUMN"
    )
    if says_none(dataset):
        rows = rows.with_columns(patient_id="slide_id")
        if shared := _torn_barcodes(rows):
            raise Refusal(
                f"`patient: none` would leak, for the ids show that {some(shared, 5)} have "
                "several slides. Remove it, and patients are read from the ids."
            )
        return rows
    if len(known):
        slide, patient = rows.drop_nulls("by_id").sort("slide_id")["slide_id", "by_id"].row(0)
        notices.append(f"Patients are read from the slides' ids: {patient} from {slide}.")
    if len(known) < len(rows) and not dataset.other_for:
        notices.append(
            f"{cause}, so each {'other ' * bool(len(known))}slide counts as its own patient. If a "
            f"patient has several slides, scores will be too high. {REMEDY}, or confirm it with "
            "`columns: {patient: none}`."
        )
    return rows.with_columns(
        patient_id=pl.coalesce("by_id", "slide_id"), assumed=pl.col("by_id").is_null()
    )


def people(slides: pl.DataFrame) -> pl.DataFrame:
    """Each patient under each `name` that they go by: the table's, and what a slide's id shows."""
    rows = slides.drop_nulls("patient_id").with_columns(mapped("slide_id", slide_id))
    names = pl.concat(
        rows.select("patient_id", name=name)
        for name in ("patient_id", mapped("slide_id", patient_in))
    )
    return names.drop_nulls().with_columns(mapped("name", fold_label)).unique()


def shared_patients(slides: pl.DataFrame, others: pl.DataFrame) -> list[str]:
    return sorted(set(people(slides).join(people(others), "name")["patient_id"]))


def check_one_label_each(slides: pl.DataFrame) -> None:
    mixed = slides.filter(pl.col("label").n_unique().over("patient_id") > 1)
    if patients := mixed["patient_id"].unique().sort().to_list():
        raise Refusal(
            f"a patient's bag needs one label, but there are several for "
            f"{count(len(patients), 'patient')}: {some(patients)}. Give each one label, or set "
            "`bags: slide`."
        )
