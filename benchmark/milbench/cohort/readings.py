"""The ways to read a file as rows of text: one for each sheet, or one for each separator."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import fastexcel
import polars as pl

from milbench.errors import Refusal, suggest

SEPARATORS = ",;\t|"
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_BYTES = 2**30
MAX_ROWS = 2_000_000
MAX_CELLS = 100_000_000
SAVE_AS_UTF8 = "Save it as 'CSV UTF-8' or .xlsx."
FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^<>]*(?<!/)>')

Rows = Iterable[Sequence[str]]


def readings(path: Path, sheet: str | None) -> dict[str, Callable[[], Rows]]:
    _check_bytes(path, path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        return _sheets(path, sheet)
    if sheet is not None:
        raise Refusal(f"{path.name} is not a workbook, so it has no sheets. Remove `sheet`.")
    if suffix == ".parquet":
        scan = pl.scan_parquet(path, glob=False)
        _check_shape(path, scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
        frame = pl.DataFrame([*_text_columns(scan.select(~pl.selectors.nested()).collect())])
        rows = [frame.columns, *_as_text(frame)]
        return {"": lambda: rows}
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if text.count("\0") > len(text) // 10:  # as in UTF-16, or in what is no text at all
        raise Refusal(f"{path.name} is not UTF-8 text. {SAVE_AS_UTF8}")
    lines = text.count("\n") or 1
    _check_shape(path, lines, max(map(text.count, SEPARATORS)) // lines + 1)
    return {separator: partial(_text_rows, text, separator) for separator in SEPARATORS}


def _text_rows(text: str, separator: str) -> Rows:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def check_quotes(path: Path, separator: str) -> None:
    """A quote that is left open takes the rows below it into its cell, without an error."""
    number = 1
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        try:
            for row in csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True):
                if any(_holds_rows(cell, separator, len(row)) for cell in row):
                    raise csv.Error
                number += 1
        except csv.Error as error:
            raise Refusal(
                f'{path.name} has a stray quote (") in row {number}. Remove or close it.'
            ) from error


def _holds_rows(cell: str, separator: str, width: int) -> bool:
    """As between two ditto marks. A note of two or three lines may have that many by chance."""
    breaks = cell.count("\n")
    suspect = breaks > 2 or cell.startswith((separator, "\n")) or cell.endswith(separator)
    return suspect and cell.count(separator) == breaks * (width - 1) > 0


def _sheets(path: Path, wanted: str | None) -> dict[str, Callable[[], Rows]]:
    if zipfile.is_zipfile(path):
        _check_unpacked(path)
    book = fastexcel.read_excel(path)
    if wanted is not None and wanted not in book.sheet_names:
        raise Refusal(f"{path.name} has no sheet '{wanted}'. {suggest(wanted, book.sheet_names)}")

    @cache
    def rows(name: str) -> Rows:
        sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        return _as_text(pl.DataFrame(sheet)) if wanted or sheet.visible == "visible" else []

    return {name: partial(rows, name) for name in ([wanted] if wanted else book.sheet_names)}


def _check_unpacked(path: Path) -> None:
    """A sheet is read as a full rectangle, so one stray cell in a far corner takes all memory."""
    with zipfile.ZipFile(path) as archive:
        _check_bytes(path, sum(part.file_size for part in archive.infolist()))
        for name in archive.namelist():
            if name.startswith("xl/worksheets/"):
                rows, letters = 0, b""
                for cell in FILLED_CELL.finditer(archive.read(name)):
                    rows, letters = max(rows, int(cell[2])), max(letters, cell[1].rjust(3))
                columns = sum(26**at * (c - 64) for at, c in enumerate(letters.strip()[::-1]))
                _check_shape(path, rows, columns)


def _text_columns(frame: pl.DataFrame) -> Iterator[pl.Series]:
    for column in frame:
        with suppress(pl.exceptions.PolarsError):  # such as a duration, or a picture's bytes
            text = column.cast(pl.String)
            # One blank cell makes pandas store whole numbers as floats.
            yield text.str.strip_suffix(".0") if column.dtype.is_float() else text


def _as_text(frame: pl.DataFrame) -> list[tuple[str, ...]]:
    return frame.cast(pl.String).fill_null("").rows()


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise Refusal(f"{path.name} holds more than 1 GiB. Keep only the columns that are needed.")


def _check_shape(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or rows * columns > MAX_CELLS:
        raise Refusal(
            f"{path.name} spans {rows:,} rows and {columns:,} columns. The limits are "
            f"{MAX_ROWS:,} rows and {MAX_CELLS:,} cells. Keep only what is needed."
        )
