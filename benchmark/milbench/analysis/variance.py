"""Where the differences between runs come from, and how small an effect could have shown."""

import numpy as np
import polars as pl
from scipy import special

from milbench.analysis.intervals import POWER, SIGNIFICANCE
from milbench.analysis.results import AXES, CONFIGURATION


def split_and_seed(scores: pl.DataFrame) -> pl.DataFrame:
    """Each configuration's variance between splits and between seeds, for one metric.

    It takes two seeds to tell them apart. They are descriptive, since splits overlap.
    """
    value = pl.col("value")
    splits = scores.group_by(*CONFIGURATION, "split", maintain_order=True).agg(
        mean=value.mean(), within=value.var(), seeds=pl.len()
    )
    between = pl.col("mean").var() - (pl.col("within").mean() / pl.col("seeds")).mean()
    return (
        splits.group_by(CONFIGURATION, maintain_order=True)
        .agg(var_split=between.clip(0), var_seed=pl.col("within").mean())
        .drop_nulls("var_seed")
    )


def variance_shares(scores: pl.DataFrame) -> dict[str, float]:
    """Each source's share of the sum of squares, for one dataset and metric.

    Sources are taken out in turn, so that the shares add up even when some runs are missing.
    """
    left = pl.col("left")
    frame = scores.with_columns(left=pl.col("value") - pl.col("value").mean())
    total = remaining = float((frame["left"] ** 2).sum())
    if total < 1e-18:
        return {}
    sources = {name: [name] for name in ("split", *AXES) if scores[name].n_unique() > 1}
    shares = {}
    for name, columns in (sources | {"interactions": ["split", *AXES]}).items():
        frame = frame.with_columns(left - left.mean().over(columns))
        before, remaining = remaining, float((frame["left"] ** 2).sum())
        shares[name] = (before - remaining) / total
    if scores["seed"].n_unique() > 1:
        shares["seed"] = remaining / total
    else:
        shares["interactions and seed"] = shares.pop("interactions")
    return {name: share for name, share in shares.items() if name in sources or share > 1e-12}


def detectable_difference(comparisons: pl.DataFrame) -> float | None:
    """The true difference that a typical one of these tests, alone, would find 4 times in 5."""
    tests = comparisons.filter(pl.col("error") > 0)
    if tests.is_empty():
        return None
    freedom = tests["freedom"].to_numpy()
    errors = special.stdtrit(freedom, 1 - SIGNIFICANCE / 2) + special.stdtrit(freedom, POWER)
    return float(np.median(errors * tests["error"].to_numpy()))
