"""Each configuration's scores, and its paired differences from others."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from milbench.analysis import bootstrap
from milbench.analysis.intervals import holm, nadeau_bengio
from milbench.analysis.results import AXES, CONFIGURATION, TUNED, Results
from milbench.training.classification import BY_PATIENT, MAIN_METRICS, lower_is_better

BASELINE = [f"baseline_{column}" for column in CONFIGURATION]
AS_BASELINE = dict(zip(CONFIGURATION, BASELINE, strict=True))
SIGNIFICANCE = 0.05


class Analysis:
    """Intervals come from the corrected t-test over splits or, where the test set never changes,
    from a bootstrap over patients. `method` says which."""

    def __init__(self, results: Results) -> None:
        self.results = results
        index = [*CONFIGURATION, "split", "seed", "n_train", "n_test"]
        scores = results.runs.unpivot(results.metrics, index=index, variable_name="metric")
        self.scores = scores.drop_nulls("value")
        self.configurations = results.runs.select(CONFIGURATION).unique(maintain_order=True)

    @cached_property
    def summary(self) -> pl.DataFrame:
        """`n` and `sd` are over runs; the mean and its interval are over splits."""
        by = [*CONFIGURATION, "metric"]
        spread = self.scores.group_by(by).agg(n=pl.len().cast(pl.Int64), sd=pl.col("value").std())
        # A metric that is undefined in every run still gets its row, if it is a main one.
        main = pl.DataFrame({"metric": [self.results.primary, *MAIN_METRICS]})
        metrics = pl.concat(
            [
                self.results.datasets.join(main, how="cross", maintain_order="left_right").select(
                    "dataset", "metric"
                ),
                self.scores.select("dataset", "metric"),
            ]
        ).unique(maintain_order=True)
        means = self._estimate(self.scores, by, lambda row: self._draws(row, CONFIGURATION))
        highest = pl.when(pl.col("metric").str.ends_with("log_loss")).then(np.inf).otherwise(1.0)
        return (
            self.configurations.join(metrics, "dataset", maintain_order="left_right")
            .join(means, by, "left", maintain_order="left")
            .join(spread, by, "left", maintain_order="left")
            .select(
                *by,
                pl.col("n", "splits").fill_null(0),
                pl.col("estimate").alias("mean"),
                "sd",
                pl.col("ci_low", "ci_high").clip(0, highest),
                "method",
            )
        )

    @cached_property
    def ranking(self) -> pl.DataFrame:
        """The summary of the primary metric, each dataset's best first.

        Those that lack a split come last, for the missing one may be the hard one.
        """
        complete = pl.col("splits") == pl.col("splits").max().over("dataset")
        ranked = self.summary.filter(metric=self.results.primary).with_columns(complete=complete)
        descending = [True, not lower_is_better(self.results.primary)]
        ranked = ranked.sort(
            "complete", "mean", descending=descending, nulls_last=True, maintain_order=True
        )
        return self.results.datasets.select("dataset").join(
            ranked, "dataset", maintain_order="left_right"
        )

    @cached_property
    def comparisons(self) -> pl.DataFrame:
        """Each configuration against those that differ from it only by one axis's baseline, and
        each tuned one against itself untuned. A dataset's pairs are one Holm family."""
        itself = self.configurations.with_columns(pl.col(CONFIGURATION).name.prefix("baseline_"))
        others = [(axis, axis, self._baseline(axis).over("dataset")) for axis in AXES]
        others.insert(0, ("tuning", "model", pl.col("model").str.strip_suffix(TUNED)))
        pairs = pl.concat(
            itself.with_columns(other.alias(f"baseline_{column}"), axis=pl.lit(axis)).filter(
                pl.col(column) != pl.col(f"baseline_{column}")
            )
            for axis, column, other in others
        ).unique(CONFIGURATION + BASELINE, keep="first", maintain_order=True)
        return self._differences(pairs, self.scores)

    @cached_property
    def against_best(self) -> pl.DataFrame:
        """Each configuration against its dataset's best, on the primary metric.

        The best was picked after looking, so the correction is over all pairs in the dataset.
        """
        ranked = self.ranking.select(CONFIGURATION).with_row_index("place")
        better = ranked.rename(AS_BASELINE).with_columns(dataset="baseline_dataset")
        pairs = ranked.join(better, "dataset", maintain_order="left_right")
        pairs = pairs.filter(pl.col("place") > pl.col("place_right")).select(
            CONFIGURATION + BASELINE
        )
        tests = self._differences(pairs, self.scores.filter(metric=self.results.primary))
        best = better.unique("dataset", keep="first")
        return tests.join(best, BASELINE, "semi", maintain_order="left")

    def _baseline(self, axis: str) -> pl.Expr:
        """The one that the study names; else `none` or mean pooling; else the first."""
        column = pl.col(axis)
        wanted = [
            self.results.baselines.get(axis),
            *(("probe", "mean") if axis == "model" else ["none"]),
        ]
        present = [column.filter(column == name).first() for name in wanted if name]
        return pl.coalesce(*present, column.first())

    def _differences(self, pairs: pl.DataFrame, scores: pl.DataFrame) -> pl.DataFrame:
        theirs = scores.drop("n_train", "n_test").rename(AS_BASELINE)
        paired = (
            pairs.join(scores, CONFIGURATION, maintain_order="left_right")
            .join(theirs, [*BASELINE, "metric", "split", "seed"], maintain_order="left")
            .with_columns(value=pl.col("value") - pl.col("value_right"))
        )
        tests = self._estimate(
            paired,
            [*pairs.columns, "metric"],
            lambda row: self._draws(row, CONFIGURATION, BASELINE),
        )
        adjusted = holm(pl.col("p")).over("dataset", "metric")
        return tests.rename({"estimate": "difference"}).with_columns(p_holm=adjusted)

    def _estimate(
        self, values: pl.DataFrame, by: list[str], draws: Callable[[dict[str, Any]], np.ndarray]
    ) -> pl.DataFrame:
        # Seeds are averaged within a split first: they are not independent evidence.
        splits = values.group_by(*by, "split", maintain_order=True)
        found = nadeau_bengio(splits.agg(pl.col("value", "n_train", "n_test").mean()), by)
        is_fixed = pl.col("dataset").is_in(self._fixed_datasets)
        found = found.with_columns(
            method=pl.when(is_fixed).then(pl.lit("bootstrap")).otherwise(pl.lit("corrected t"))
        ).with_row_index()
        redone = [
            row | bootstrap.interval(draws(row)) for row in found.filter(is_fixed).rows(named=True)
        ]
        return (
            pl.concat([found.filter(~is_fixed), pl.DataFrame(redone, found.schema)])
            .sort("index")
            .drop("index")
        )

    def _draws(self, row: dict[str, Any], *sides: list[str]) -> np.ndarray:
        """Of a configuration's mean or, on the runs that both have, of its lead over another."""
        keys = [tuple(row[column] for column in (*side, "metric")) for side in sides]
        own, *others = (self._replicates.get(key, {}) for key in keys)
        for other in others:
            own = {run: draws - other[run] for run, draws in own.items() if run in other}
        return bootstrap.mean_over_runs(own)

    @cached_property
    def _fixed_datasets(self) -> list[str]:
        """Those whose splits all test the same slides."""
        tested = (
            self.results.splits.filter(part="test")
            .group_by("dataset")
            .agg(same=pl.len() == pl.col("split").n_unique() * pl.col("slide_id").n_unique())
        )
        return tested.filter("same")["dataset"].to_list()

    @cached_property
    def _replicates(self) -> bootstrap.Replicates:
        wanted = {self.results.primary, *MAIN_METRICS, *(BY_PATIENT + m for m in MAIN_METRICS)}
        found: bootstrap.Replicates = {}
        for dataset in self._fixed_datasets:
            defined = set(self.scores.filter(dataset=dataset)["metric"])
            found |= bootstrap.replicates(self.results, dataset, sorted(wanted & defined))
        return found


def wins_and_losses(comparisons: pl.DataFrame, metric: str) -> pl.DataFrame:
    """For each entry of each axis, in how many settings it beat its baseline."""
    gain = pl.col("difference") * (-1 if lower_is_better(metric) else 1)
    clear = pl.col("p_holm").fill_null(1) < SIGNIFICANCE
    entry, baseline = changed_entries()
    return (
        comparisons.filter(metric=metric)
        .group_by("axis", entry, baseline, maintain_order=True)
        .agg(
            wins=(gain > 1e-9).sum(),
            ties=(gain.abs() <= 1e-9).sum(),
            losses=(gain < -1e-9).sum(),
            clear_wins=(clear & (gain > 0)).sum(),
            clear_losses=(clear & (gain < 0)).sum(),
            mean_difference=pl.col("difference").mean(),
        )
    )


def changed_entries() -> tuple[pl.Expr, pl.Expr]:
    """What a comparison is about: `entry` and `baseline`, from the column in which they differ."""
    differs = [pl.col(axis) != pl.col(f"baseline_{axis}") for axis in AXES]
    entry, baseline = (
        pl.coalesce(
            pl.when(d).then(pl.col(prefix + axis)) for d, axis in zip(differs, AXES, strict=True)
        )
        for prefix in ("", "baseline_")
    )
    return entry.alias("entry"), baseline.alias("baseline")
