"""Which of a table's columns names the patients. One that goes unnoticed is a leak."""

import re
from collections.abc import Collection

import polars as pl

from milbench.cohort.dataset import PATIENT_COLUMNS, Dataset
from milbench.cohort.labels import MISSING
from milbench.cohort.tables import Table, fold_column, words_of
from milbench.errors import Refusal

LIKELY_COLUMN = re.compile(r"patient|subject|person(?!al)|^case", re.IGNORECASE)
PERSON = re.compile(r"patient|subject|person(?!al)|participant|donor|mrn", re.IGNORECASE)
PERSON_ID = re.compile(r"(patient|subject)[\W_]*([gu]?u?id|code|key|num|ref|pseudo|#)", re.I)
TRAIT = re.compile(r"(?<![a-z])age|age$|year|birth|weight|height|bmi|surviv", re.IGNORECASE)
ID_NAME = re.compile(r"id\b|ident|code|key|name|number|num\b|no\b|nr\b|ref|pseudo|#", re.I)
ID_WORD = r"(?:[gu]?u?id|identifier|(?:bar)?code|key|num(?:ber|mer|ero)?|no|nr|ref|hash|name|#)"
PERSON_WORD = r"(?:patient(?:en)?|subject|participant|donor|person|individual|proband|animal|mouse)"
PEOPLE = re.compile(
    rf"(?:anon\w*?|pseudo\w*?|study)?"
    rf"(?:(?:{ID_WORD})?{PERSON_WORD}s?(?:{ID_WORD})?|(?:pt|pat|subj){ID_WORD}|{ID_WORD}pat)"
)
DESCRIPTION = re.compile(
    r"age|batch|date|day|year|scanner|stain|site|hospital|cent(er|re)|institution|fold|split"
    r"|label|class|diagnos[ie]s|(sub|histo)?type|histology|morphology|icd|oncotree|grade|stage"
    r"|score|gleason"
)
MOST_CASES_EACH = 10


def patient_column(table: Table, dataset: Dataset, slide_column: str) -> str | None:
    if dataset.patient_pattern or (says_none(dataset) and not dataset.slide_table):
        return None
    others = [name for name in table.header if name != slide_column]
    if dataset.slide_table:  # the first column is the one that joined the tables
        usual = {fold_column(name) for name in (dataset.columns.patient or "", *PATIENT_COLUMNS)}
        others = [
            name
            for name in others
            if fold_column(name) in usual or PERSON.search(name) or LIKELY_COLUMN.search(name)
            if _may_be_people(table, name, table.header[0])
        ]
    if named := dataset.columns.patient:
        column = table.require([named])
        if dataset.slide_table and column not in others:
            raise Refusal(
                f"'{column}' cannot be the patient: it must have one value for each "
                f"'{table.header[0]}', by which the tables are joined, and not the same for all."
            )
        return column
    found = usual_column(table, others)
    if found is None and (likely := likely_columns(table, others)):
        raise Refusal(
            f"its table may name its patients in '{likely[0]}'. Say so with "
            f"`columns: {{patient: {likely[0]}}}`, or name the right column"
            + ("." if dataset.slide_table else ", or write `patient: none`.")
        )
    return found


def usual_column(table: Table, among: Collection[str]) -> str | None:
    """A patient may have several cases, so those serve only if nothing seems to name the person."""
    found = table.find(PATIENT_COLUMNS, among)
    case = table.find(list(filter(is_case, PATIENT_COLUMNS)), among)
    # A PID may be a pathology number.
    doubtful = found and case and fold_column(found) == "pid" and _divides(table, found, case)
    return None if doubtful or people_beside_cases(table, among) else found


def is_usual(column: str) -> bool:
    return fold_column(column) in map(fold_column, PATIENT_COLUMNS)


def names_people(column: str) -> bool:
    """As `donor_no` and `Pt ID` do, and `donor_age` does not."""
    return bool(PEOPLE.fullmatch(fold_column(column)))


def describes_slides(column: str) -> bool:
    """Such a column may follow the label closely, in a cohort with one slide for each patient."""
    return any(map(DESCRIPTION.fullmatch, words_of(column)))


def is_case(column: str) -> bool:
    return fold_column(column).startswith("case")


def _may_be_people(table: Table, column: str, key: str) -> bool:
    if column == key:
        return True
    return table.cells(column).n_unique() > 1 and not _divides(table, column, key)


def _divides(table: Table, column: str, groups: str) -> bool:
    return bool(_pairs(table, groups, column)["case"].is_duplicated().any())


def _pairs(table: Table, case: str, who: str) -> pl.DataFrame:
    pairs = pl.DataFrame({"case": table.cells(case), "who": table.cells(who)})
    pairs = pairs.select(pl.all().str.to_lowercase())
    return pairs.unique().filter(~pl.any_horizontal(pl.all().is_in(MISSING)))


def people_beside_cases(table: Table, among: Collection[str]) -> list[str]:
    case = table.find(PATIENT_COLUMNS, among)
    if case is None or not is_case(case):
        return []

    def groups_cases(column: str) -> bool:
        pairs = _pairs(table, case, column)
        cases, people = (pairs[name].n_unique() for name in ("case", "who"))
        return len(pairs) == cases and max(3, cases / MOST_CASES_EACH) <= people < cases

    return [
        name
        for name in filter(PERSON.search, among)
        if PERSON_ID.search(name) or (not TRAIT.search(name) and groups_cases(name))
    ]


def likely_columns(table: Table, among: Collection[str]) -> list[str]:
    """The likeliest first."""
    named = sorted(filter(LIKELY_COLUMN.search, among), key=lambda n: not PERSON_ID.search(n))
    return people_beside_cases(table, among) or named


def says_none(dataset: Dataset) -> bool:
    return (dataset.columns.patient or "").casefold() == "none"
