"""What a command gives back."""

from dataclasses import dataclass, field

import polars as pl


@dataclass(frozen=True)
class Outcome:
    table: pl.DataFrame
    failures: list[str] = field(default_factory=list)
    """Slides and runs that failed while the others went on."""
