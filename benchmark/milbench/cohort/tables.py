"""Reads tables as people save them. Every cell stays text."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from zipfile import BadZipFile

import fastexcel
import polars as pl

from milbench.cohort.readings import SAVE_AS_UTF8, WORKBOOKS, check_quotes, readings
from milbench.errors import Refusal, describe, some, suggest

ROWS_ABOVE_HEADER = 30
UNDECODED = "\N{REPLACEMENT CHARACTER}"
# A spreadsheet runs a cell that starts like this, so our own tables put an apostrophe before it.
FORMULA_START = r"'*[=+\-@\t\r]"


@dataclass(frozen=True)
class Table:
    """The rows below the header. `row` is the number that a spreadsheet shows beside each."""

    path: Path
    header: list[str]
    rows: list[tuple[int, Sequence[str]]]
    sheets: list[str] = field(default_factory=list)
    """Those of a workbook that have such a header. The first was read."""

    @property
    def sheet_notices(self) -> list[str]:
        if not (others := self.sheets[1:]):
            return []
        return [
            f"Only the sheet '{self.sheets[0]}' of {self.path.name} is read, not {some(others)}."
        ]

    @property
    def notices(self) -> list[str]:
        rows = [str(number) for number, cells in self.rows if UNDECODED in "".join(cells)]
        places = ["its header"] * (UNDECODED in "".join(self.header))
        places += [f"row {some(rows, 5)}"] * bool(rows)
        undecoded = (
            f"{self.path.name} has bytes that are not UTF-8 in {' and '.join(places)}. "
            "No id or label has any."
        )
        return self.sheet_notices + [undecoded] * bool(places)

    def find(self, names: Sequence[str], among: Iterable[str] | None = None) -> str | None:
        """The first of these columns that exists, ignoring case, spaces and punctuation."""
        folded = [(c, fold_column(c)) for c in (self.header if among is None else among)]
        for name in names:
            wanted = fold_column(name)
            matches = [column for column, key in folded if key == wanted]
            if len(matches) > 1 and matches.count(name) != 1:
                raise Refusal(f"{self.path.name} has several columns '{name}'. Rename all but one.")
            if matches:
                return name if name in matches else matches[0]
        return None

    def require(self, names: Sequence[str], remedy: str = "") -> str:
        if (found := self.find(names)) is None:
            hint = suggest(names[0], filter(None, self.header))
            sheets = "".join(f" {each} `sheet` names another." for each in self.sheet_notices)
            if UNDECODED in "".join(self.header):
                hint += f" Its header is not UTF-8 text. {SAVE_AS_UTF8}"
            raise Refusal(f"{self.path.name} has no column '{names[0]}'. {remedy}{hint}{sheets}")
        return found

    def cells(self, column: str) -> pl.Series:
        at = self.header.index(column)
        text = pl.Series(
            [row[at] if at < len(row) else "" for _, row in self.rows], dtype=pl.String
        )
        return text.str.normalize("NFC").str.strip_chars().str.replace(f"^'({FORMULA_START})", "$1")

    def exact_cells(self, column: str) -> pl.Series:
        """For a column that results depend on, where two values may differ in a lost letter."""
        cells = self.cells(column)
        if damaged := [self.rows[at][0] for at in cells.str.contains(UNDECODED).arg_true()]:
            raise Refusal(
                f"{self.path.name} is not UTF-8 text in row {some(damaged)} of the column "
                f"'{column}'. {SAVE_AS_UTF8}"
            )
        return cells

    def select(self, **columns: str | None) -> pl.DataFrame:
        """`row`, and the named columns as trimmed text. A column named None comes out null."""
        return pl.DataFrame({"row": [number for number, _ in self.rows]}).with_columns(
            (pl.lit(None, pl.String) if column is None else self.exact_cells(column)).alias(name)
            for name, column in columns.items()
        )


def read_table(
    path: Path, key_columns: Sequence[str], remedy: str = "", sheet: str | None = None
) -> Table:
    """The table whose header is the first row to hold one of `key_columns`."""
    keys = {fold_column(name) for name in key_columns}
    lack = f"has no header with a column '{key_columns[0]}'. {remedy}"
    return find_table(path, lambda cells: not keys.isdisjoint(map(fold_column, cells)), lack, sheet)


def find_table(
    path: Path, is_header: Callable[[Sequence[str]], bool], lack: str, sheet: str | None = None
) -> Table:
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise Refusal(f"the table {path} {cause}.")
    if not path.stat().st_size:
        raise Refusal(f"{path.name} is empty. Save or copy it again.")
    try:
        ways = readings(path, sheet)
        headers = [
            (number, name, [cell.strip() for cell in cells])
            for name, reading in ways.items()
            for number, cells in enumerate(islice(reading(), ROWS_ABOVE_HEADER), 1)
            if is_header(cells)
        ]
        # A lone cell is more often a title than the header of a table of one column.
        headers = [each for each in headers if sum(map(bool, each[2])) > 1] or headers
        if not headers:
            tops = (next(filter(any, reading()), ["nothing"]) for reading in ways.values())
            first = (cell[:60] for cell in max(tops, key=len))
            shown = some(first)
            hint = f" It is not UTF-8 text. {SAVE_AS_UTF8}" * (UNDECODED in shown)
            raise Refusal(f"{path.name} {lack}Its first row holds: {shown}.{hint}")
        # The first sheet that has a header; or the separator that gives the first and widest.
        if not (workbook := path.suffix.lower() in WORKBOOKS):
            headers.sort(key=lambda each: (each[0], -len(each[2])))
        start, name, header = headers[0]
        numbered = islice(enumerate(ways[name](), 1), start, None)
        rows = [(number, cells) for number, cells in numbered if "".join(cells).strip()]
    except (
        OSError,
        BadZipFile,
        csv.Error,
        pl.exceptions.PolarsError,
        fastexcel.FastExcelError,
    ) as error:
        cause = describe(error).partition(" Context:")[0]
        raise Refusal(
            f"cannot read {path.name} ({cause}). Check that it is whole, has no password, and is "
            "what its extension says."
        ) from error
    as_text = not workbook and name  # Parquet has no separator
    if as_text and any("\n" in "".join(cells) for cells in (header, *(c for _, c in rows))):
        check_quotes(path, name)
    if long := [number for number, cells in rows if "".join(cells[len(header) :]).strip()]:
        raise Refusal(
            f"{path.name} has more cells than its header in row {some(long)}. "
            "Put quotes around any value that holds the separator."
        )
    if not rows:
        raise Refusal(f"{path.name} has no rows below its header.")
    sheets = list(dict.fromkeys(name for _, name, _ in headers)) if workbook else []
    return Table(path, header, rows, sheets)


def write_csv(frame: pl.DataFrame, path: Path) -> None:
    """Write a table whose text a spreadsheet shows as text, and `read_table` reads back."""
    cells = frame.with_columns(pl.col(pl.String).str.replace(f"^({FORMULA_START})", "'$1"))
    cells.rename(lambda name: re.sub(f"^({FORMULA_START})", r"'\1", name)).write_csv(path)


def mapped(column: str, function: Callable[[str], str | None]) -> pl.Expr:
    def apply(cells: pl.Series) -> pl.Series:
        results = {cell: function(cell) for cell in cells.drop_nulls().unique()}
        return pl.Series([results.get(cell) for cell in cells], dtype=pl.String)

    return pl.col(column).map_batches(apply, pl.String)


def lacks_header(path: Path, cell: str) -> Refusal:
    return Refusal(
        f"{path.name} has no header: its first row holds the id '{cell}'. Add a row above it that "
        "names the columns, such as slide_id, patient_id and label, and use those in `columns`."
    )


def words_of(column: str) -> list[str]:
    """As in `tumor_site`, `Tumor Site` and `TumorSite`."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).casefold())


def fold_column(name: str) -> str:
    return re.sub(r"[\s_.\-\ufeff\u200b]", "", unicodedata.normalize("NFC", name)).casefold()
