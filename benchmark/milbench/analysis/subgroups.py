"""Scores within the groups that a column of the label table makes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from milbench.analysis.pooled import Estimate, Pooled
from milbench.analysis.results import CONFIGURATION, Results

EVERYONE = "all"
SCHEMA = (
    dict.fromkeys((*CONFIGURATION, "column", "group"), pl.String)
    | {"patients": pl.Int64, "bags": pl.Int64, "positive": pl.Int64, "metric": pl.String}
    | dict.fromkeys(Estimate._fields, pl.Float64)
)


def subgroup_scores(
    results: Results,
    pools: Mapping[tuple[str, ...], Pooled],
    metrics: list[str],
    best: tuple[str, ...],
) -> pl.DataFrame:
    """A row per configuration, group and metric of one dataset. Only `best` gets intervals."""
    # A patient's bag whose slides disagree is in each of their groups.
    members = results.subgroups.join(results.cohort, ["dataset", "slide_id"], maintain_order="left")
    groups = members.group_by("column", "group", maintain_order=True).agg("bag").rows()
    rows = []
    for key, pool in pools.items():
        bags = pl.Series(pool.bags, dtype=pl.String)
        parts = [(EVERYONE, "", pool.only(np.ones(len(bags), bool)))] + [
            (column, group, pool.only(chosen))
            for column, group, own in groups
            if (chosen := bags.is_in(own).to_numpy()).any()
        ]
        rows += [
            (*key, column, group, *row)
            for column, group, part in parts
            for row in _scores(part, metrics, key == best)
        ]
    return pl.DataFrame(rows, SCHEMA, orient="row")


def _scores(part: Pooled, metrics: list[str], intervals: bool) -> Iterator[tuple[Any, ...]]:
    positive = part.scored.positive
    sizes = (
        len(np.unique(part.patients)),
        len(set(part.bags)),
        None if positive is None else len(set(part.bags[part.scored.labels == positive])),
    )
    for metric in metrics:
        if intervals and metric in ("sensitivity", "specificity"):
            yield *sizes, metric, *getattr(part, metric)(positive)
        else:
            yield *sizes, metric, *part.metric(metric, intervals)
