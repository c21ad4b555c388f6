"""Each configuration's scores, and its paired differences from the baselines."""

import polars as pl

from milbench.analysis.intervals import holm, nadeau_bengio
from milbench.analysis.results import CONFIGURATION

BASELINE = [f"baseline_{column}" for column in CONFIGURATION]


def scores(runs: pl.DataFrame, metrics: list[str]) -> pl.DataFrame:
    """A row for each run and metric that is defined."""
    index = [*CONFIGURATION, "split", "seed", "n_train", "n_test"]
    return runs.unpivot(metrics, index=index, variable_name="metric").drop_nulls("value")


def per_split(long: pl.DataFrame, by: list[str]) -> pl.DataFrame:
    """Seeds are averaged within a split first: they are not independent evidence."""
    return long.group_by(*by, "split", maintain_order=True).agg(
        pl.col("value", "n_train", "n_test").mean()
    )


def summarise(runs: pl.DataFrame, metrics: list[str]) -> pl.DataFrame:
    """`n` and `sd` are over runs; the mean and its interval are over splits."""
    by = [*CONFIGURATION, "metric"]
    long = scores(runs, metrics)
    spread = long.group_by(by).agg(n=pl.len().cast(pl.Int64), sd=pl.col("value").std())
    expected = (
        runs.select(CONFIGURATION)
        .unique(maintain_order=True)
        .join(
            long.select("metric").unique(maintain_order=True),
            how="cross",
            maintain_order="left_right",
        )
    )
    return (
        expected.join(nadeau_bengio(per_split(long, by), by), by, "left", maintain_order="left")
        .join(spread, by, "left", maintain_order="left")
        .select(
            *by,
            pl.col("n", "splits").fill_null(0),
            pl.col("estimate").alias("mean"),
            "sd",
            pl.col("ci_low", "ci_high").clip(0, 1),
        )
    )


def compare(runs: pl.DataFrame, metrics: list[str]) -> pl.DataFrame:
    """Each configuration against those that differ from it only by one axis's baseline.

    An axis's baseline is its first entry, or `none`. A dataset's pairs are one Holm family.
    """
    configurations = runs.select(CONFIGURATION).unique(maintain_order=True)
    pairs = []
    for axis in CONFIGURATION[1:]:
        column = pl.col(axis)
        baseline = pl.when((column == "none").any()).then(pl.lit("none")).otherwise(column.first())
        pairs.append(
            configurations.with_columns(pl.col(CONFIGURATION).name.prefix("baseline_"))
            .with_columns(baseline.over("dataset").alias(f"baseline_{axis}"))
            .filter(column != pl.col(f"baseline_{axis}"))
        )
    long = scores(runs, metrics)
    theirs = long.drop("n_train", "n_test").rename(dict(zip(CONFIGURATION, BASELINE, strict=True)))
    paired = (
        pl.concat(pairs)
        .join(long, CONFIGURATION, maintain_order="left_right")
        .join(theirs, [*BASELINE, "metric", "split", "seed"], maintain_order="left")
        .with_columns(value=pl.col("value") - pl.col("value_right"))
    )
    by = [*CONFIGURATION, *BASELINE, "metric"]
    tests = nadeau_bengio(per_split(paired, by), by).rename({"estimate": "difference"})
    return tests.with_columns(p_holm=holm(pl.col("p")).over("dataset", "metric"))
