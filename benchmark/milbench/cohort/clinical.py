"""Joins a table of slides to a table of patients, as STAMP keeps them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from milbench.cohort.dataset import LABEL_COLUMNS, PATIENT_COLUMNS, Dataset
from milbench.cohort.files import slide_id
from milbench.cohort.labels import MISSING, classes_in, fold_label, listed, wanted_values
from milbench.cohort.patient_columns import is_case
from milbench.cohort.patients import check_spellings, extracted
from milbench.cohort.tables import Table, fold_column, lacks_header, mapped, read_table
from milbench.errors import Refusal, count, some

PATIENT_REMEDY = "Name yours with `columns: {patient: ...}`. "
# The GDC has a row for each of a patient's diagnoses, earlier cancers and recurrences included.
IS_PRIMARY = ("diagnoses.diagnosis_is_primary_disease", "diagnosis_is_primary_disease")
KIND_OF_TUMOUR = ("diagnoses.classification_of_tumor", "classification_of_tumor")
JOIN_REMEDY = "Give the column to join by the same name in both, such as patient_id."


def joined(slides: Table, slide: str, dataset: Dataset, notices: list[str]) -> Table:
    """Each slide's row, followed by its patient's in `labels`, whose columns outrank its own."""
    named = [dataset.columns.patient] if dataset.columns.patient else []
    clinical = read_table(dataset.labels, [*named, *PATIENT_COLUMNS], PATIENT_REMEDY, dataset.sheet)
    notices += clinical.notices
    if dataset.patient_pattern:
        key = clinical.require(named or PATIENT_COLUMNS, PATIENT_REMEDY)
        ids = slides.select(slide_id=slide).select(mapped("slide_id", slide_id))
        patients = ids.select(extracted(dataset.patient_pattern)).to_series().fill_null("")
    else:
        key, counterpart = _keys(clinical, slides, named, notices)
        patients = slides.exact_cells(counterpart)
    label = clinical.require(
        [dataset.columns.label] if dataset.columns.label else LABEL_COLUMNS,
        "Name yours with `columns: {label: ...}`. ",
    )
    seen = {fold_label(patient) for patient in patients}
    if fold_label(key) in seen and not _same(key, list(PATIENT_COLUMNS)):
        raise lacks_header(clinical.path, key)
    _check_spellings(clinical, key, slides.path.name, patients, notices)
    clinical = _primary_diagnoses(clinical, dataset, notices)
    _check_labels(clinical, key, label, dataset, seen)

    records = defaultdict(list)
    for patient, (_, cells) in zip(clinical.cells(key), clinical.rows, strict=True):
        if (folded := fold_label(patient)) not in MISSING and patient != key:
            records[folded].append(cells)
    if seen.isdisjoint(records):
        raise Refusal(
            f"{slides.path.name} and {clinical.path.name} have no patient in common: one has "
            f"{some(patients.unique().sort(), 3)}, the other {some(clinical.cells(key), 3)}. "
            "Write the ids the same way in both."
        )
    unseen = records.keys() - seen
    if idle := sorted(
        {patient for patient in clinical.cells(key) if fold_label(patient) in unseen}
    ):
        notices.append(f"Without a slide: {count(len(idle), 'patient')} ({some(idle, 5)}).")

    theirs = [at for at, c in enumerate(clinical.header) if c != key and not _same(c, [slide])]
    header = [key, *(clinical.header[at] for at in theirs)]
    own = [at for at, column in enumerate(slides.header) if not _same(column, header)]
    rows: list[tuple[int, Sequence[str]]] = [
        (number, [patient, *_picked(record, theirs), *_picked(cells, own)])
        for patient, (number, cells) in zip(patients, slides.rows, strict=True)
        for record in records.get(fold_label(patient), [[]])
    ]
    return Table(slides.path, [*header, *_picked(slides.header, own)], rows)


def _keys(clinical: Table, slides: Table, named: list[str], notices: list[str]) -> tuple[str, str]:
    """The columns to join by. Running numbers of cases would match those of other patients."""
    names, tables = [*named, *PATIENT_COLUMNS], (clinical, slides)
    key, counterpart = (table.require(names, PATIENT_REMEDY) for table in tables)
    if only := _only_match(clinical, slides, names):
        if not _same(only[0], [only[1]]):
            notices.append(_taken_for(slides, only[1], clinical, only[0]))
        if not (_same(only[0], [only[1]]) and key != only[0] and counterpart != only[1]):
            return only
    if shared := [name for name in names if all(table.find([name]) for table in tables)]:
        by = clinical.require(shared), slides.require(shared)
        if key != by[0] and counterpart != by[1]:
            _check_agreement(clinical, slides, by, (key, counterpart))
        return by
    cases = [name for name in PATIENT_COLUMNS if is_case(name)]
    kinds = [name for name in names if name not in cases], cases
    names = next((kind for kind in kinds if all(table.find(kind) for table in tables)), names)
    for table in tables:
        choices = [column for column in table.header if _same(column, names)]
        if len(choices) > 1 and not table.find(named):
            raise Refusal(
                f"{clinical.path.name} and {slides.path.name} share no column of patients, and "
                f"{table.path.name} has {some(choices)}. {JOIN_REMEDY}"
            )
    key, counterpart = (table.require(names) for table in tables)
    notices.append(_taken_for(slides, counterpart, clinical, key))
    return key, counterpart


def _only_match(clinical: Table, slides: Table, names: list[str]) -> tuple[str, str] | None:
    """The GDC's tables have a UUID beside the barcode, and either may be called `case_id`."""
    first, second = (
        {c: set(map(fold_label, table.cells(c))) - MISSING for c in table.header if _same(c, names)}
        for table in (clinical, slides)
    )
    # Numbers match by chance, so they are left to the columns' names.
    common = {(a, b): first[a] & second[b] for a in first for b in second}
    pairs = [pair for pair, values in common.items() if values]
    return pairs[0] if len(pairs) == 1 and not all(map(str.isdigit, common[pairs[0]])) else None


def _taken_for(slides: Table, counterpart: str, clinical: Table, key: str) -> str:
    return f"'{counterpart}' of {slides.path.name} is taken for '{key}' of {clinical.path.name}."


def _check_spellings(
    clinical: Table, key: str, slide_table: str, patients: pl.Series, notices: list[str]
) -> None:
    """A spreadsheet drops leading zeros from a whole column, so the two tables may differ."""
    own, theirs = set(clinical.cells(key)), set(patients)
    check_spellings(own, clinical.path.name)
    check_spellings(theirs, slide_table)
    written = {fold_label(patient): patient for patient in sorted(own)}
    pairs = [(p, written[f]) for p in sorted(theirs - own) if p and (f := fold_label(p)) in written]
    if padded := [pair for pair in pairs if pair[0].isdigit()]:
        notices.append(f"The tables are joined without leading zeros: {listed(padded)}.")


def _primary_diagnoses(clinical: Table, dataset: Dataset, notices: list[str]) -> Table:
    flag = clinical.find(IS_PRIMARY)
    if not flag or any(_same(name, [*IS_PRIMARY, *KIND_OF_TUMOUR]) for name in dataset.where):
        return clinical
    pairs = zip(clinical.rows, clinical.cells(flag), strict=True)
    rows = [row for row, cell in pairs if fold_label(cell) not in ("false", "no", "0")]
    if dropped := len(clinical.rows) - len(rows):
        notices.append(
            f"Only primary diagnoses are used: '{flag}' is false in {count(dropped, 'row')}."
        )
    return replace(clinical, rows=rows)


def _check_agreement(
    clinical: Table, slides: Table, by: tuple[str, str], people: tuple[str, str]
) -> None:
    """Each table may number its cases on its own."""
    first, second = (
        table.select(key=key, who=who).select(mapped("key", fold_label), mapped("who", fold_label))
        for table, key, who in zip((clinical, slides), by, people, strict=True)
    )
    common = list(set(first["who"]) & set(second["who"]) - MISSING)
    both = first.unique().join(second.unique().filter(pl.col("who").is_in(common)), "key")
    if len(both.filter(pl.col("who") != pl.col("who_right"), ~pl.col("who").is_in(MISSING))):
        raise Refusal(
            f"{clinical.path.name} and {slides.path.name} both have '{by[0]}', but rows that agree "
            f"in it differ in '{people[0]}' and '{people[1]}'. {JOIN_REMEDY}"
        )


def _check_labels(clinical: Table, key: str, label: str, dataset: Dataset, seen: set[str]) -> None:
    """Among the rows and the classes that the study keeps, of patients who have slides."""
    wanted = [
        cells.is_in(wanted_values(name, given, cells))
        for name, given in dataset.where.items()
        if (column := clinical.find([name])) and not (cells := clinical.cells(column)).is_empty()
    ]
    rows = clinical.select(patient=key, label=label).filter(pl.col("patient") != "", *wanted)
    rows = rows.with_columns(
        who=mapped("patient", fold_label), folded=mapped("label", fold_label)
    ).filter(pl.col("folded").is_in(list(classes_in(rows["label"]))))
    classes = {old: None if to is None else str(to) for old, to in dataset.classes_by_label.items()}
    rows = rows.with_columns(folded=mapped("label", dataset.label_key))
    rows = rows.with_columns(mapped("folded", lambda old: classes.get(old, old)))
    rows = rows.drop_nulls("folded").filter(pl.col("who").is_in(seen))
    torn = rows.filter(pl.col("folded").n_unique().over("who") > 1)
    if places := torn.group_by("who", maintain_order=True).agg(pl.first("patient"), "row").rows():
        named = some(f"{patient} (rows {some(numbers)})" for _, patient, numbers in places)
        raise Refusal(
            f"{clinical.path.name} gives a patient different labels: {named}. Keep one for each, "
            "or choose among the rows with `where`."
        )


def _picked(cells: Sequence[str], places: list[int]) -> list[str]:
    return [cells[at] if at < len(cells) else "" for at in places]


def _same(column: str, others: list[str]) -> bool:
    return fold_column(column) in map(fold_column, others)
