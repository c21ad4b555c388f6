"""Each configuration's scores, and its paired differences from others."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from milbench.analysis import bootstrap
from milbench.analysis.all_pairs import against
from milbench.analysis.intervals import SIGNIFICANCE, holm, nadeau_bengio
from milbench.analysis.paired import CORRECTED_T, Sample, paired_tests
from milbench.analysis.predictions import each_run
from milbench.analysis.results import AXES, CONFIGURATION, TUNED, Results
from milbench.analysis.samples import configurations_of, samples
from milbench.analysis.ties import with_ties
from milbench.training.classification import BY_PATIENT, MAIN_METRICS, lower_is_better

BASELINE = [f"baseline_{column}" for column in CONFIGURATION]
AS_BASELINE = dict(zip(CONFIGURATION, BASELINE, strict=True))
EFFECT = ["dataset", "axis", "entry", "baseline"]


class Analysis:
    """A mean's interval comes from the corrected t-test over splits or, where the test set never
    changes, from a bootstrap over patients. Differences get the paired test.
    `method` says which."""

    def __init__(self, results: Results) -> None:
        self.results = results
        index = [*CONFIGURATION, "split", "seed", "n_train", "n_test"]
        scores = results.runs.unpivot(results.metrics, index=index, variable_name="metric")
        self.scores = scores.drop_nulls("value")
        self.configurations = results.runs.select(CONFIGURATION).unique(maintain_order=True)

    @cached_property
    def summary(self) -> pl.DataFrame:
        """`n` and `sd` are over runs; the mean and its interval are over splits."""
        means = self._means.with_row_index()
        wanted = {self.results.primary, *MAIN_METRICS, *(BY_PATIENT + m for m in MAIN_METRICS)}
        redone = []
        for dataset in self._fixed_datasets:
            rows = means.filter(dataset=dataset).drop_nulls("mean")
            metrics = sorted(wanted & set(rows["metric"]))
            replicates = bootstrap.replicates(self.results, dataset, metrics)
            for row in rows.rows(named=True):
                draws = replicates.get(tuple(row[c] for c in (*CONFIGURATION, "metric")), {})
                interval = bootstrap.interval(bootstrap.mean_over_runs(draws))
                redone.append(row | interval | {"method": "bootstrap"})
        both = pl.concat([pl.DataFrame(redone, means.schema), means])
        return both.unique("index", keep="first").sort("index").drop("index")

    @cached_property
    def ranking(self) -> pl.DataFrame:
        """The summary of the primary metric, each dataset's best first."""
        return self._ranked(self.summary)

    @cached_property
    def comparisons(self) -> pl.DataFrame:
        """Each configuration against those that differ from it only by one axis's baseline, and
        each tuned one against itself untuned. A dataset's pairs are one Holm family."""
        return self._family(self._pairs, [*CONFIGURATION, *BASELINE, "axis"])

    @cached_property
    def main_effects(self) -> pl.DataFrame:
        """The mean of the comparisons that change one baseline into one entry, over all the
        `settings` of the other axes. A dataset's effects are one Holm family."""
        pairs = self._pairs.with_columns(
            pl.when(axis="tuning").then(pl.lit(name)).otherwise(column).alias(alias)
            for column, alias, name in zip(
                changed_entries(), EFFECT[2:], ("tuned", "untuned"), strict=True
            )
        )
        effects = pairs.group_by(EFFECT, maintain_order=True).agg(
            "row", "baseline_row", settings=pl.len().cast(pl.Int64)
        )
        return self._family(effects, [*EFFECT, "settings"])

    @cached_property
    def against_best(self) -> pl.DataFrame:
        """Each configuration against its dataset's best, on the primary metric.

        The best was picked after looking, so the corrections are over all pairs in the dataset.
        """
        metric, found = self.results.primary, []
        ranked = self._ranked(self._means).select(CONFIGURATION)
        ranked = ranked.join(self._rows, CONFIGURATION, maintain_order="left")
        for (dataset,), own in ranked.group_by("dataset", maintain_order=True):
            tests = against(self._samples_of(str(dataset), [metric])[metric], own["row"][0])
            pairs = own.join(own[0].drop("row").rename(AS_BASELINE), how="cross")
            pairs = pairs.with_columns(metric=pl.lit(metric))
            found.append(pairs.join(tests, "row", maintain_order="left").drop("row"))
        return self._with_ties(pl.concat(found), "p_all_pairs")

    @cached_property
    def _means(self) -> pl.DataFrame:
        """The summary without the bootstrap, which is slow and not needed for ranking."""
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
        # Seeds are averaged within a split first: they are not independent evidence.
        splits = self.scores.group_by(*by, "split", maintain_order=True)
        means = nadeau_bengio(splits.agg(pl.col("value", "n_train", "n_test").mean()), by)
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
                method=pl.when(pl.col("estimate").is_not_null()).then(pl.lit(CORRECTED_T)),
            )
        )

    def _ranked(self, summary: pl.DataFrame) -> pl.DataFrame:
        """Those that lack a split come last, for the missing one may be the hard one."""
        complete = pl.col("splits") == pl.col("splits").max().over("dataset")
        ranked = summary.filter(metric=self.results.primary).with_columns(complete=complete)
        descending = [True, not lower_is_better(self.results.primary)]
        ranked = ranked.sort(
            "complete", "mean", descending=descending, nulls_last=True, maintain_order=True
        )
        return self.results.datasets.select("dataset").join(
            ranked, "dataset", maintain_order="left_right"
        )

    @cached_property
    def _rows(self) -> pl.DataFrame:
        """Where each configuration is in its dataset's samples."""
        return pl.concat(map(configurations_of, self.configurations.partition_by("dataset")))

    @cached_property
    def _pairs(self) -> pl.DataFrame:
        itself = self.configurations.with_columns(pl.col(CONFIGURATION).name.prefix("baseline_"))
        others = [(axis, axis, self._baseline(axis).over("dataset")) for axis in AXES]
        others.insert(0, ("tuning", "model", pl.col("model").str.strip_suffix(TUNED)))
        pairs = pl.concat(
            itself.with_columns(other.alias(f"baseline_{column}"), axis=pl.lit(axis)).filter(
                pl.col(column) != pl.col(f"baseline_{column}")
            )
            for axis, column, other in others
        ).unique(CONFIGURATION + BASELINE, keep="first", maintain_order=True)
        baselines = self._rows.select(pl.all().name.prefix("baseline_"))
        pairs = pairs.join(self._rows, CONFIGURATION, maintain_order="left")
        return pairs.join(baselines, BASELINE, maintain_order="left")

    def _baseline(self, axis: str) -> pl.Expr:
        """The one that the study names; else `none` or mean pooling; else the first."""
        column = pl.col(axis)
        wanted = [
            self.results.baselines.get(axis),
            *(("probe", "mean") if axis == "model" else ["none"]),
        ]
        present = [column.filter(column == name).first() for name in wanted if name]
        return pl.coalesce(*present, column.first())

    def _family(self, pairs: pl.DataFrame, names: list[str]) -> pl.DataFrame:
        """Tests each `row` against its `baseline_row`. Where those are lists, their means."""
        pairs, found = pairs.with_row_index(), []
        for dataset, by_metric in self._samples.items():
            own = pairs.filter(dataset=dataset)
            sides = own["row"].to_numpy(), own["baseline_row"].to_numpy()
            for metric, sample in by_metric.items():
                if own["row"].dtype == pl.List and len(own):
                    means = sample.averaged(list(zip(*sides, strict=True)))
                    tests = paired_tests(means, *np.arange(2 * len(own)).reshape(-1, 2).T)
                else:
                    tests = paired_tests(sample, *(side.astype(int) for side in sides))
                found.append(
                    own.select("index", *names).with_columns(metric=pl.lit(metric)).hstack(tests)
                )
        tests = pl.concat(found).drop_nulls("difference").sort("index", maintain_order=True)
        tests = tests.with_columns(
            p_holm=holm(pl.col("p")).over("dataset", "metric"),
            tests=pl.col("p").count().over("dataset", "metric"),
        )
        return self._with_ties(tests.drop("index"), "p_holm")

    def _with_ties(self, tests: pl.DataFrame, corrected: str) -> pl.DataFrame:
        sizes = self.results.cohort.group_by("dataset").agg(
            patients=pl.col("patient_id").n_unique()
        )
        margin = pl.when(metric=self.results.primary).then(pl.lit(self.results.margin, pl.Float64))
        tests = tests.join(sizes, "dataset", "left", maintain_order="left")
        tests = with_ties(tests.with_columns(margin=margin), corrected)
        return tests.drop("patients", "margin", "tests", "floor")

    @cached_property
    def _samples(self) -> dict[str, dict[str, Sample]]:
        found, primary = {}, self.results.primary
        for dataset in self.configurations["dataset"].unique(maintain_order=True):
            defined = {primary, *self.scores.filter(dataset=dataset)["metric"].unique()}
            metrics = [metric for metric in self.results.metrics if metric in defined]
            found[dataset] = self._samples_of(dataset, metrics)
        return found

    def _samples_of(self, dataset: str, metrics: list[str]) -> dict[str, Sample]:
        runs = self.results.runs.filter(dataset=dataset)
        # Average precision is slow to resample, and would take most of the time.
        slow = {"average_precision", BY_PATIENT + "average_precision"} - {self.results.primary}
        defined = [metric for metric in metrics if metric not in slow and runs[metric].count()]
        predictions = each_run(replace(self.results, runs=runs))
        return samples(runs, predictions, metrics, defined, dataset in self._fixed_datasets)

    @cached_property
    def _fixed_datasets(self) -> list[str]:
        """Those whose splits all test the same slides."""
        tested = (
            self.results.splits.filter(part="test")
            .group_by("dataset")
            .agg(same=pl.len() == pl.col("split").n_unique() * pl.col("slide_id").n_unique())
        )
        return tested.filter("same")["dataset"].to_list()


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
