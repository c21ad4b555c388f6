"""One dataset's part of an analysis, with the names that its configurations go by."""

from functools import cached_property
from typing import Any

import polars as pl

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

    def title_of(self, metric: str) -> str:
        """With the positive class, where the metric depends on which one that is."""
        sided = metric.removeprefix(BY_PATIENT) in (*BINARY_METRICS, "average_precision")
        named = sided and self.positive is not None
        return metric_title(metric) + f" (positive: {self.positive})" * named

    def name_of(self, row: Row) -> str:
        return name_of(row, self.axes)
