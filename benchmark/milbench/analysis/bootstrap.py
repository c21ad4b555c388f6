"""A bootstrap over patients, for a test set that never changes: one split, or an external set."""

from collections import defaultdict

import numpy as np
import polars as pl

from milbench.analysis.predictions import each_run, reweighted
from milbench.analysis.results import Results

DRAWS = 2000

Replicates = dict[tuple[str, ...], dict[tuple[str, int], np.ndarray]]
"""By (*configuration, metric), and then by (split, seed)."""


def replicates(results: Results, dataset: str, metrics: list[str]) -> Replicates:
    """Every run's scores under the same draws, so that they can be averaged."""
    results = results.only(pl.col("dataset") == dataset)
    if results.predictions.is_empty():
        return {}
    patients, counts = _draw_patients(results.predictions)
    found: Replicates = defaultdict(dict)
    for run in each_run(results):
        numbers = np.searchsorted(patients, run.patients)
        scores = reweighted(run.scored, numbers, counts[:, numbers], metrics)
        for metric, values in zip(metrics, scores, strict=True):
            if not np.isnan(values).all():
                found[*run.configuration, metric][run.split, run.seed] = values
    return found


def mean_over_runs(draws: dict[tuple[str, int], np.ndarray]) -> np.ndarray:
    """Over seeds within each split, and then over splits."""
    splits = defaultdict(list)
    for (split, _), values in draws.items():
        splits[split].append(values)
    return np.mean([np.mean(seeds, 0) for seeds in splits.values()] or [[np.nan]], 0)


def interval(draws: np.ndarray) -> dict[str, float | None]:
    """A 95% percentile interval."""
    draws = draws[~np.isnan(draws)]
    if len(draws) < DRAWS / 2 or (np.ptp(draws) < 1e-12 < abs(draws[0])):
        return dict.fromkeys(("ci_low", "ci_high"))  # nothing is known of its spread
    low, high = np.percentile(draws, [2.5, 97.5])
    return {"ci_low": low, "ci_high": high}


def _draw_patients(predictions: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Sorted patients, and how often each is drawn: within classes, if each has one label."""
    pairs = predictions.select("patient_id", "label").unique()
    patients, first = np.unique(pairs["patient_id"].to_numpy(), return_index=True)
    strata = (
        pairs["label"].to_numpy()[first] if len(pairs) == len(patients) else np.zeros(len(patients))
    )
    return patients, draw_within(strata, DRAWS)


def draw_within(strata: np.ndarray, draws: int) -> np.ndarray:
    """How often each patient is drawn: (draws, patients)."""
    counts = np.zeros((draws, len(strata)), np.int16)
    rng = np.random.default_rng(0)
    for stratum in np.unique(strata):
        size = int((members := strata == stratum).sum())
        counts[:, members] = rng.multinomial(size, np.full(size, 1 / size), draws)
    return counts
