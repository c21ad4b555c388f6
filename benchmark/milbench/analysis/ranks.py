"""Friedman's test of whether methods rank alike across independent datasets."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from milbench.analysis.results import AXES
from milbench.analysis.summary import SIGNIFICANCE, Analysis
from milbench.training.classification import lower_is_better


@dataclass(frozen=True)
class Friedman:
    ranks: np.ndarray
    chi_square: float
    p: float
    critical_difference: float
    """Nemenyi's: mean ranks further apart than this differ."""


def friedman(scores: np.ndarray) -> Friedman:
    """For a row per dataset and a column per method, higher being better."""
    from scipy import stats  # slow to import, and most studies have one dataset

    datasets, methods = scores.shape
    ranks = stats.rankdata(-scores.round(12), axis=1)
    centre = (methods + 1) / 2
    spread = ((ranks - centre) ** 2).sum()  # smaller with ties, which is the correction for them
    between = datasets**2 * ((ranks.mean(0) - centre) ** 2).sum()
    chi_square = (methods - 1) * between / spread if spread else 0.0
    q = stats.studentized_range.ppf(1 - SIGNIFICANCE, methods, np.inf) / np.sqrt(2)
    critical = q * np.sqrt(methods * (methods + 1) / (6 * datasets))
    return Friedman(ranks.mean(0), chi_square, stats.chi2.sf(chi_square, methods - 1), critical)


def ranks_across_datasets(analysis: Analysis) -> tuple[list[str], pl.DataFrame, Friedman] | None:
    """The datasets used, and the mean rank of each method that all of them have."""
    datasets = _independent_datasets(analysis)
    means = analysis.ranking.filter(pl.col("dataset").is_in(datasets)).drop_nulls("mean")
    # Where datasets share no encoder, as with ready-made features, encoders are averaged.
    shared = [
        a
        for a in AXES
        if (means.group_by(a).agg(pl.col("dataset").n_unique())["dataset"] == len(datasets)).any()
    ]
    if len(datasets) < 2 or not shared:
        return None
    cells = means.group_by(*shared, "dataset", maintain_order=True).agg(pl.col("mean").mean())
    methods = cells.group_by(shared, maintain_order=True).agg(pl.col("mean").sort_by("dataset"))
    methods = methods.filter(pl.col("mean").list.len() == len(datasets))
    if len(methods) < 2:
        return None
    sign = -1 if lower_is_better(analysis.results.primary) else 1
    test = friedman(sign * np.array(methods["mean"].to_list()).T)
    return datasets, methods.select(*shared, mean_rank=test.ranks).sort("mean_rank"), test


def _independent_datasets(analysis: Analysis) -> list[str]:
    """Those that have their own models, and share no slide or patient id with an earlier one."""
    results = analysis.results
    chosen, seen = [], set[object]()
    for name in results.datasets.filter(pl.col("external_for").is_null())["dataset"]:
        own = set(results.slides.filter(dataset=name)["digest"].drop_nulls())
        own |= set(results.cohort.filter(dataset=name)["patient_id"])
        if not own & seen:
            chosen.append(name)
            seen |= own
    return chosen
