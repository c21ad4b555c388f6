"""The pieces of a report. All their text is plain, and is escaped where it is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import polars as pl
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Table:
    name: str
    shown: pl.DataFrame
    """As the page and the LaTeX file show it."""
    data: pl.DataFrame | None = None
    """The numbers behind it, for the CSV file, if `shown` has them as text."""


@dataclass(frozen=True)
class Plot:
    name: str
    draw: Callable[[], Figure]


@dataclass(frozen=True)
class Prose:
    name: str
    paragraphs: list[str]
    references: list[str]


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    """What it has between backticks is shown as code."""
    blocks: Sequence[Table | Plot | Prose] = field(default_factory=list)
