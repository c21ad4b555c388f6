"""Reads tables as people save them. Every cell stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import fastexcel
import polars as pl

from milbench.errors import Refusal, describe, some, suggest

SEPARATORS = ",;\t|"
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
ROWS_ABOVE_HEADER = 30
MAX_BYTES = 2**30
# A spreadsheet runs a cell that starts like this, so our own tables put an apostrophe before it.
FORMULA_START = r"'*[=+\-@\t\r]"

Rows = Iterable[Sequence[str]]


@dataclass(frozen=True)
class Table:
    """The rows below the header. `row` is the number that a spreadsheet shows beside each."""

    path: Path
    header: list[str]
    rows: list[tuple[int, Sequence[str]]]

    def find(self, names: Sequence[str]) -> str | None:
        """The first of these columns that exists, ignoring case, spaces and punctuation."""
        for name in names:
            matches = [column for column in self.header if _fold(column) == _fold(name)]
            if len(matches) > 1 and matches.count(name) != 1:
                raise Refusal(f"{self.path.name} has several columns '{name}'. Rename all but one.")
            if matches:
                return name if name in matches else matches[0]
        return None

    def require(self, names: Sequence[str], remedy: str = "") -> str:
        if (found := self.find(names)) is None:
            hint = suggest(names[0], filter(None, self.header))
            raise Refusal(f"{self.path.name} has no column '{names[0]}'. {remedy}{hint}")
        return found

    def select(self, **columns: str | None) -> pl.DataFrame:
        """`row`, and the named columns as trimmed text. A column named None comes out null."""
        frame = pl.DataFrame({"row": [number for number, _ in self.rows]})
        for name, column in columns.items():
            cells: list[str | None] = [None] * len(self.rows)
            if column is not None:
                at = self.header.index(column)
                cells = [row[at] if at < len(row) else "" for _, row in self.rows]
            text = pl.Series(name, cells, pl.String).str.strip_chars()
            frame = frame.with_columns(text.str.replace(f"^'({FORMULA_START})", "$1"))
        return frame


def read_table(path: Path, key_columns: Sequence[str], remedy: str = "") -> Table:
    """The table whose header is the first row to hold one of `key_columns`."""
    if not path.is_file():
        raise Refusal(f"the table {path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"{path.name} is larger than 1 GiB. Keep only the columns that are needed.")
    keys = {_fold(name) for name in key_columns}
    try:
        readings = _readings(path)
        headers = [
            (number, -len(cells), index, [cell.strip() for cell in cells])
            for index, reading in enumerate(readings)
            for number, cells in enumerate(islice(reading(), ROWS_ABOVE_HEADER), 1)
            if len(cells) > 1 and any(_fold(cell) in keys for cell in cells)
        ]
        if not headers:
            first = next((cells for cells in readings[0]() if any(cells)), ["nothing"])
            raise Refusal(
                f"{path.name} has no header with a column '{key_columns[0]}'. {remedy}"
                f"Its first row holds: {some(first)}."
            )
        # The first sheet that has a header; or the separator that gives the first and widest.
        start, _, index, header = headers[0] if path.suffix.lower() in WORKBOOKS else min(headers)
        numbered = islice(enumerate(readings[index](), 1), start, None)
        rows = [(number, cells) for number, cells in numbered if "".join(cells).strip()]
    except UnicodeDecodeError as error:
        raise Refusal(f"{path.name} is not UTF-8 text. Save it as 'CSV UTF-8' or .xlsx.") from error
    except (OSError, csv.Error, pl.exceptions.PolarsError, fastexcel.FastExcelError) as error:
        raise Refusal(f"cannot read {path.name} ({describe(error)})") from error
    if long := [number for number, cells in rows if "".join(cells[len(header) :]).strip()]:
        raise Refusal(
            f"{path.name} has more cells than its header in row {some(long)}. "
            "Put quotes around any value that holds the separator."
        )
    if not rows:
        raise Refusal(f"{path.name} has no rows below its header.")
    return Table(path, header, rows)


def write_csv(frame: pl.DataFrame, path: Path) -> None:
    """Write a table whose text a spreadsheet shows as text, and `read_table` reads back."""
    cells = frame.with_columns(pl.col(pl.String).str.replace(f"^({FORMULA_START})", "'$1"))
    cells.rename(lambda name: re.sub(f"^({FORMULA_START})", r"'\1", name)).write_csv(path)


def _readings(path: Path) -> list[Callable[[], Rows]]:
    """The ways to read a file as rows: one per sheet, or one per separator."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        frame = pl.read_parquet(path, glob=False).select(~pl.selectors.nested())
        return [_frame_rows(frame, frame.columns)]
    if suffix in WORKBOOKS:
        book = fastexcel.read_excel(path)
        sheets = (
            book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            for name in book.sheet_names
        )
        return [_frame_rows(pl.DataFrame(sheet)) for sheet in sheets]
    text = path.read_text(encoding="utf-8-sig")
    return [_text_rows(text, separator) for separator in SEPARATORS]


def _frame_rows(frame: pl.DataFrame, *above: list[str]) -> Callable[[], Rows]:
    rows = [*above, *frame.cast(pl.String).fill_null("").rows()]
    return lambda: rows


def _text_rows(text: str, separator: str) -> Callable[[], Rows]:
    return lambda: csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _fold(name: str) -> str:
    return re.sub(r"[\s_.\-]", "", name).casefold()
