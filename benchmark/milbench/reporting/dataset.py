"""One dataset's part of an analysis, with the names that its configurations go by."""

from functools import cached_property
from typing import Any

import polars as pl

from milbench.analysis.pooled import Pooled, pooled
from milbench.analysis.results import CONFIGURATION, Results
from milbench.analysis.summary import SIGNIFICANCE, Analysis
from milbench.reporting.text import metric_title, name_of, varying
from milbench.training.classification import BINARY_METRICS, BY_PATIENT, lower_is_better

Row = dict[str, Any]
LEADERS = 4


class DatasetView:
    def __init__(self, analysis: Analysis, dataset: str) -> None:
        self.analysis, self.name = analysis, dataset
        self.results = analysis.results.only(pl.col("dataset") == dataset)
        self.metric = self.results.primary
        self.classes: list[str] = self.results.dataset(dataset)["classes"]
        positive = self.results.dataset(dataset)["positive"]
        self.positive: str | None = None if positive is None else self.classes[positive]
        self.metric_title = self.title_of(self.metric)
        self.scores = analysis.scores.filter(dataset=dataset, metric=self.metric)
        self.comparisons = analysis.comparisons.filter(dataset=dataset, metric=self.metric)
        self.axes = varying(self.results.runs)

    @cached_property
    def ranking(self) -> pl.DataFrame:
        """Best first, with `p_all_pairs` against the best, and `behind` if that is significant."""
        tests = self.analysis.against_best.select(*CONFIGURATION, "difference", "p_all_pairs")
        ranked = self.analysis.ranking.filter(dataset=self.name)
        ranked = ranked.join(tests, CONFIGURATION, "left", maintain_order="left")
        names = pl.Series([self.name_of(row) for row in ranked.rows(named=True)])
        worse = (pl.col("difference") > 0) == lower_is_better(self.metric)
        behind = (worse & (pl.col("p_all_pairs") < SIGNIFICANCE)).fill_null(False)
        return ranked.with_columns(name=names, behind=behind)

    @cached_property
    def leaders(self) -> dict[str, Results]:
        """The best few configurations' own results."""
        return {
            row["name"]: self.results.only(*(pl.col(c) == row[c] for c in CONFIGURATION))
            for row in self.ranking.drop_nulls("mean").head(LEADERS).rows(named=True)
        }

    @cached_property
    def pools(self) -> dict[tuple[str, ...], Pooled]:
        return pooled(self.results, self.name) if self.leaders else {}

    @cached_property
    def pools_by_rank(self) -> list[tuple[Row, Pooled]]:
        """The rows of `ranking` that have predictions, with those."""
        rows = {tuple(row[c] for c in CONFIGURATION): row for row in self.ranking.rows(named=True)}
        return [(row, self.pools[key]) for key, row in rows.items() if key in self.pools]

    @cached_property
    def solved(self) -> list[str]:
        """The models that were fitted without epochs."""
        finished = self.results.runs.filter(status="ok")
        curves = finished.join(self.results.curves, "run_id", maintain_order="left")
        steps = pl.col("train_loss").list.len().fill_null(0).max()
        models = curves.group_by("model", maintain_order=True).agg(steps)
        return models.filter(train_loss=0)["model"].to_list()

    def title_of(self, metric: str) -> str:
        """With the positive class, where the metric depends on which one that is."""
        sided = metric.removeprefix(BY_PATIENT) in (*BINARY_METRICS, "average_precision")
        named = sided and self.positive is not None
        return metric_title(metric) + f" (positive: {self.positive})" * named

    def name_of(self, row: Row) -> str:
        return name_of(row, self.axes)
