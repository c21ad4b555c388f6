"""What a dataset's tables say of its slides, before any file is looked at."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import polars as pl

from milbench.cohort.barcodes import is_normal_tissue
from milbench.cohort.clinical import joined
from milbench.cohort.dataset import LABEL_COLUMNS, SLIDE_COLUMNS, Columns, Dataset
from milbench.cohort.files import slide_id
from milbench.cohort.labels import (
    class_names,
    classes_in,
    fold_label,
    look_alike,
    wanted_values,
)
from milbench.cohort.pathobench import Task
from milbench.cohort.patient_columns import patient_column
from milbench.cohort.patients import check_spellings, in_one_spelling
from milbench.cohort.relabelling import by_spelling, relabelled
from milbench.cohort.tables import Table, fold_column, lacks_header, mapped, read_table
from milbench.errors import Problems, Refusal, count, some

OTHER = "Other"


@dataclass(frozen=True)
class Listing:
    table: Table
    slide_column: str
    label_column: str | None
    patients: dict[str, str | None]
    """Every slide that the table names, with what its column of patients says."""
    labelled: pl.DataFrame
    """The rows that are wanted and have a label. A slide may have several."""

    @property
    def slides(self) -> pl.DataFrame:
        return self.labelled.sort("site").unique("slide_id", keep="last").sort("row")

    def renamed(self, names: Mapping[str, str]) -> Self:
        return replace(
            self,
            patients={names.get(slide, slide): who for slide, who in self.patients.items()},
            labelled=self.labelled.with_columns(pl.col("slide_id").replace(names)),
        )

    def check_header(self, on_disk: Collection[str]) -> None:
        """A table without one has lost its first slide to the columns' names."""
        first, label = slide_id(self.slide_column), self.label_column or ""
        if fold_column(label) in LABEL_COLUMNS or first in self.patients:
            return
        alike = _shape(first) != first and _shape(first) in map(_shape, self.patients)
        if first in on_disk or (alike and fold_label(label) in self.labelled["folded"]):
            raise lacks_header(self.table.path, self.slide_column)

    def other_columns(self, rows: pl.DataFrame, named: Columns) -> "Cells":
        """Less those that are known to hold something else than patients."""
        roles = self.slide_column, self.label_column, named.site, named.type, named.mpp
        taken = {fold_column(name) for name in roles if name is not None}
        names = [name for name in self.table.header if fold_column(name) not in taken]
        return Cells(self.table, dict.fromkeys(names), rows["index"])

    def column(self, name: str) -> dict[str, str]:
        cells = self.table.exact_cells(column := self.table.require([name]))
        rows = self.labelled.with_columns(cell=cells.gather(self.labelled["index"]))
        filled = rows.filter(pl.col("cell") != "").with_columns(value=mapped("cell", fold_label))
        _check_agreement(filled, "value", f"values of '{column}'", self.table)
        return dict(rows.sort("cell")["slide_id", "cell"].rows())


@dataclass(frozen=True, eq=False)
class Cells(Mapping[str, pl.Series]):
    """Some rows of some columns, read when asked for: a table may have thousands of genes."""

    table: Table
    names: dict[str, None]
    indices: pl.Series

    def __getitem__(self, name: str) -> pl.Series:
        return self.table.cells(name).gather(self.indices)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def read_listing(
    dataset: Dataset, task: Task | None, problems: Problems, notices: list[str]
) -> Listing:
    table, slide, label, every = _read_rows(dataset, task, notices)
    if nameless := every.filter(slide_id="")["row"].to_list():
        problems.add(f"{table.path.name} has no slide id in row {some(nameless)}. Fill it in.")
    rows = every = every.filter(pl.col("slide_id") != "")
    if dataset.where:
        rows = _where(rows, table, dataset.where, notices)
    if dataset.slide_table:
        rows = _without_normal_tissue(rows, notices)
    if not dataset.patient_pattern:
        with problems.gather():
            notices += check_spellings(rows["patient_id"].drop_nulls(), table.path.name)
    rows = rows.with_columns(in_one_spelling())
    rows = by_spelling(rows, dataset, notices)
    if task and task.names and not dataset.other_for and not dataset.columns.label:
        rows = relabelled(rows, dict(task.names), "the task's label_dict", notices)
    if dataset.label_map is not None:
        rows = relabelled(rows, dataset.classes_by_label, "label_map", notices)

    if rows.is_empty() and len(every):
        raise Refusal(f"`where` or `label_map` leaves no slide of {table.path.name}. Check them.")
    labelled = rows.filter("has_label")
    if labelled.is_empty() and not nameless:
        raise Refusal(
            f"no slide of {table.path.name} has a label. Check `columns: {{label: ...}}`."
        )
    if dataset.label_map is None and (pairs := look_alike(class_names(labelled["label"]))):
        notices.append(f"These classes look alike: {some(pairs)}. `label_map` can merge them.")
    if blank := sorted(set(rows["slide_id"]) - set(labelled["slide_id"])):
        notices.append(
            f"Left out for having no label: {count(len(blank), 'slide')} ({some(blank, 5)})."
        )
    for column, what in (("patient_id", "patients"), ("folded", "labels"), ("folder", "folders")):
        with problems.gather():
            _check_agreement(labelled, column, what, table)
    return Listing(table, slide, label, dict(every["slide_id", "patient_id"].rows()), labelled)


def _read_rows(
    dataset: Dataset, task: Task | None, notices: list[str]
) -> tuple[Table, str, str | None, pl.DataFrame]:
    """The table, its columns of slides and of labels, and its rows."""
    named = dataset.columns
    slide_names = [named.slide] if named.slide else SLIDE_COLUMNS
    path = dataset.slide_table or (task.table if task else dataset.labels)
    remedy = "Name yours with `columns: {slide: ...}`"
    remedy += ". " if dataset.slide_table else ", or add a `slide_table` if its rows are patients. "
    table = read_table(path, slide_names, remedy, None if dataset.slide_table else dataset.sheet)
    notices += table.notices
    slide = table.require(slide_names)
    if dataset.slide_table:
        table = joined(table, slide, dataset, notices)
    patient = patient_column(table, dataset, slide)
    label_names = [named.label] if named.label else [task.column] if task else LABEL_COLUMNS
    remedy = "Name yours with `columns: {label: ...}`. "
    label = None if dataset.other_for else table.require(label_names, remedy)
    rows = table.select(
        written=slide,
        patient_id=patient,
        label=label,
        site=named.site and table.require([named.site]),
    ).with_row_index()
    # A row with nothing that we read is a remark or a total; a repeated header is a pasted table.
    rows = rows.filter((pl.col("written") != "") | (pl.col("label") != ""))
    rows = rows.filter(pl.col("written") != slide).with_columns(pl.col("label").fill_null(OTHER))
    rows = rows.with_columns(folded=mapped("label", fold_label))
    return (
        table,
        slide,
        label,
        rows.with_columns(
            in_one_spelling("site"),
            slide_id=mapped("written", slide_id),
            folder=pl.col("written").str.replace(r"[^/\\]*[/\\]*$", ""),
            has_label=pl.col("folded").is_in(list(classes_in(rows["label"]))),
        ),
    )


def _where(
    rows: pl.DataFrame, table: Table, where: dict[str, Any], notices: list[str]
) -> pl.DataFrame:
    kept = rows
    for column, given in where.items():
        cells = table.exact_cells(table.require([column]))
        wanted = wanted_values(column, given, cells.gather(rows["index"]))
        kept = kept.filter(cells.gather(kept["index"]).is_in(wanted))
    if dropped := rows["slide_id"].n_unique() - kept["slide_id"].n_unique():
        notices.append(f"Left out by `where`: {count(dropped, 'slide')}.")
    return kept


def _without_normal_tissue(rows: pl.DataFrame, notices: list[str]) -> pl.DataFrame:
    """A patient's label describes their tumour."""
    if normal := sorted(filter(is_normal_tissue, set(rows["slide_id"]))):
        notices.append(
            "Left out for being normal tissue (TCGA sample codes 10 to 19), to which a patient's "
            f"label does not apply: {count(len(normal), 'slide')} ({some(normal, 5)}). To use "
            "them, give each slide its own label in one table."
        )
    return rows.filter(~pl.col("slide_id").is_in(normal))


def _shape(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _check_agreement(rows: pl.DataFrame, column: str, what: str, table: Table) -> None:
    torn = rows.filter(pl.col(column).n_unique().over("slide_id") > 1)
    if places := torn.group_by("slide_id", maintain_order=True).agg("row").rows():
        named = some(f"{slide} (rows {some(dict.fromkeys(at))})" for slide, at in places)
        raise Refusal(
            f"{table.path.name} gives a slide different {what}: {named}. Keep one row for each, "
            "and give different slides different file names."
        )
