"""Tells from their values whether a column, or a part of the slides' ids, stands for people.

A patient's slides mostly share a label. Slides that only share an age or a tray do so by chance.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import special

from milbench.cohort.labels import fold_label, is_missing
from milbench.cohort.tables import mapped

FEWEST_GROUPS = 6
LARGEST_MEAN_SIZE = 25
MIXED_SHARE = 0.1
BY_CHANCE = 0.01
DEEPEST_STEM = 6
FIELD, GAP, NUMBER = r"[^\W_]+", r"[\W_]+", r"\D*\d++"


@dataclass(frozen=True)
class Grouping:
    """Of units: slides, or what passes for patients so far."""

    members: pl.DataFrame
    """unit, label and group, of the units that are in a group"""

    @classmethod
    def of(cls, units: pl.Series, labels: pl.Series, cells: pl.Series) -> "Grouping":
        members = pl.DataFrame({"unit": units, "label": labels, "group": cells})
        return cls(members.with_columns(mapped("group", as_name)).drop_nulls("group").unique())

    @property
    def groups(self) -> int:
        return self.members["group"].n_unique()

    @property
    def size(self) -> int:
        return self.members.n_unique(["unit", "group"])

    @property
    def joins_units(self) -> bool:
        """Into more groups than a flag or a running number of visits would give."""
        return self.groups < self.size <= 2 * self.groups * (self.groups - 1)

    @property
    def is_nested(self) -> bool:
        return self.size == self.members["unit"].n_unique()

    @property
    def has_many_small_groups(self) -> bool:
        if not FEWEST_GROUPS <= self.groups < self.size:
            return False
        return self.size / self.groups <= min(LARGEST_MEAN_SIZE, self.groups / 2)

    def chance(self) -> float:
        """Of so many groups with one label, if labels fell at random. 1 if many are mixed."""
        sizes = self.members.group_by("group").agg(pl.col("unit", "label").n_unique())
        shared = sizes.filter(pl.col("unit") > 1)
        mixed = int((shared["label"] > 1).sum())
        if shared.is_empty() or mixed > MIXED_SHARE * len(shared):
            return 1.0
        shares = self.members["label"].unique_counts().to_numpy() / len(self.members)
        alike = np.mean([(shares**size).sum() for size in shared["unit"]])
        return float(special.bdtr(mixed, len(shared), 1 - alike))


def as_name(cell: str) -> str | None:
    return None if is_missing(folded := fold_label(cell)) else folded


def of_one_label(groupings: Mapping[str, Grouping]) -> str | None:
    """The first of those that best show many small groups of one label, if any does."""
    chances = {name: g.chance() for name, g in groupings.items() if g.has_many_small_groups}
    best = min(chances, key=lambda name: float(f"{chances[name]:.3e}"), default=None)
    # Several stems often give the same groups, which is one try and not several.
    tries = len({(groupings[name].groups, groupings[name].size) for name in chances})
    if best is None:
        return None
    # Almost any measurement has a few values that coincide, so those need more evidence.
    sparse = groupings[best].size < 1.5 * groupings[best].groups
    return best if chances[best] * tries * (10 if sparse else 1) < BY_CHANCE else None


def defines_label(grouping: Grouping) -> bool:
    """Whether the labels are ranges of a number, as `high` and `low` are of a score."""
    numbers = pl.col("group").str.replace(",", ".").str.strip_chars("% ")
    rows = grouping.members.with_columns(numbers.cast(pl.Float64, strict=False))
    if rows["group"].null_count():
        return False
    labels = rows.sort("group", "label")["label"]
    return len(labels.rle()) == labels.n_unique()


def stems(ids: pl.Series, beginnings_only: bool = False) -> Iterator[tuple[str, pl.Series]]:
    """Each way to cut a part from the ids, as a `patient_pattern`, with the parts."""
    for pattern in (*_beginnings(), *(() if beginnings_only else _other_parts(ids))):
        find = re.compile(pattern).search
        parts = pl.Series([match and match[1] for match in map(find, ids)], dtype=pl.String)
        if parts.null_count() < len(ids):
            yield pattern + "|(.+)" * parts.has_nulls(), parts.fill_null(ids)


def _beginnings() -> Iterator[str]:
    yield f"^({FIELD})"
    for depth in range(1, DEEPEST_STEM):
        yield f"^({FIELD}(?:{GAP}{FIELD}){{{depth}}})"


def _other_parts(ids: pl.Series) -> Iterator[str]:
    """A number is never cut in two, for then any ids that count upwards would have stems."""
    for depth in range(1, DEEPEST_STEM):
        yield f"^(.+?)(?:{GAP}{FIELD}){{{depth}}}$"
        yield f"^((?:{NUMBER}){{{depth}}})"
    for depth in range(1, DEEPEST_STEM):
        yield f"^(?:{FIELD}{GAP}){{{depth}}}(.+)"
        yield f"^(?:{FIELD}{GAP}){{{depth}}}({FIELD})"
        yield f"^(?:{NUMBER}){{{depth}}}({NUMBER})"
    # Unless its last digit only ever counts a few slides.
    last = set(ids.str.slice(-1))
    yield "^(.+).$" if len(last) <= 4 and "1" in last else r"^(.+)[^\W\d]$"
