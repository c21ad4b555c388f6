"""The report's figures."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from milbench.analysis.results import CONFIGURATION
from milbench.reporting.text import METRIC_TITLES

STYLE: Any = {"text.parse_math": False, "font.size": 9, "svg.hashsalt": "milbench"}


def runs_plot(runs: pl.DataFrame, ranked: pl.DataFrame, metric: str) -> Figure:
    """Every run's score, with each configuration's mean."""
    figure = Figure(figsize=(8, 0.8 + 0.3 * len(ranked)), layout="constrained")
    axes = figure.subplots()
    values = runs.drop_nulls(metric).select(*CONFIGURATION, metric).rows_by_key(CONFIGURATION)
    for place, row in enumerate(ranked.rows(named=True)):
        scores = np.ravel(values.get(tuple(row[column] for column in CONFIGURATION), []))
        axes.plot(scores, place + np.linspace(-0.2, 0.2, len(scores)), "o", color="C0", alpha=0.4)
    axes.plot(ranked["mean"], range(len(ranked)), "|", color="black", markersize=16)
    names = [" · ".join(row) for row in ranked.select("encoder", "model", "augmentation").rows()]
    axes.set_yticks(range(len(ranked)), names)
    axes.set(xlabel=METRIC_TITLES[metric], ylim=(len(ranked) - 0.5, -0.5))
    return figure
