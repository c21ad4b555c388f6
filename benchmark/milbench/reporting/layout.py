"""Fits tables of text into the width of a page."""

import textwrap
import unicodedata
from functools import cache

import polars as pl

from milbench.analysis.results import CONFIGURATION

LONG, WRAPPED = 32, 24
"""A cell of more characters than the first may take several lines, as wide as the second."""
NARROWEST_HEADING, GAP, BOLD = 11, 2.2, 1.12
NAMING = (
    *CONFIGURATION,
    "configuration",
    "entry",
    "against",
    "with",
    "column",
    "group",
    "label",
    "prediction",
)


def side_by_side(table: pl.DataFrame, width: int) -> list[pl.DataFrame]:
    """Its columns in parts as wide as `width` digits, each led by those that name a row."""
    widths = [_width(column) for column in table]
    if sum(widths) <= width or table.width < 2:
        return [table]
    naming = next((at for at, name in enumerate(table.columns) if name not in NAMING), table.width)
    keys = list(range(max(1, naming)))

    def packed(most: int) -> list[list[int]]:
        parts = [keys]
        for at in range(len(keys), table.width):
            full = len(parts[-1]) - len(keys) >= most
            too_wide = sum(widths[each] for each in (*parts[-1], at)) > width
            if parts[-1] != keys and (full or too_wide):
                parts.append(keys)
            parts[-1] = [*parts[-1], at]
        return parts

    # Of the ways to fill the fewest parts, the most even one leaves no column on its own.
    ways = (packed(most) for most in range(1, table.width + 1))
    return [table[:, part] for part in min(ways, key=len)]


def heading_lines(column: pl.Series) -> list[str]:
    """Its name, in lines that are about as wide as its cells."""
    width = max(NARROWEST_HEADING, min(LONG, max(map(len, column), default=0)))
    return textwrap.wrap(column.name, width, break_long_words=False)


def _width(column: pl.Series) -> float:
    cells = (WRAPPED if len(cell) > LONG else _length(cell) for cell in set(column))
    headings = (min(LONG, BOLD * _length(line)) for line in heading_lines(column))
    return GAP + max([0, *cells, *headings])


def _length(text: str) -> float:
    """In widths of a digit, roughly."""
    return sum(map(_character_width, text))


@cache
def _character_width(character: str) -> float:
    if character in " .,:;()-_ijlft":
        return 0.6
    if character in "mwMW%" or unicodedata.east_asian_width(character) in "WF":
        return 1.6
    return 1.15 if character.isupper() else 1
