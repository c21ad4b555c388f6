"""Scores of all of a configuration's predictions together, with intervals over its patients."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from scipy import special

from milbench.analysis.bootstrap import draw_within
from milbench.analysis.predictions import as_scored, named_predictions
from milbench.analysis.results import CONFIGURATION, Results
from milbench.training.classification import Scored, calls

DRAWS = 1000
Z = 1.959964  # of a 95% interval
MOST_WEIGHTS = 2**21  # draws × predictions that are held at once


class Estimate(NamedTuple):
    value: float | None
    ci_low: float | None = None
    ci_high: float | None = None


@dataclass(frozen=True)
class Pooled:
    """A row per run and test bag of a known class. Each was scored by its own split's model."""

    scored: Scored
    """With each row's own thresholds."""
    bags: np.ndarray
    patients: np.ndarray
    runs: np.ndarray

    def only(self, rows: np.ndarray) -> Self:
        """As if from one run, since each run may have too few of them for a share of its own."""
        scored = self.scored
        assert scored.thresholds is not None
        scored = replace(
            scored,
            labels=scored.labels[rows],
            probabilities=scored.probabilities[rows],
            thresholds=scored.thresholds[rows],
        )
        return type(self)(scored, self.bags[rows], self.patients[rows], 0 * self.runs[rows])

    def metric(self, name: str, interval: bool = True) -> Estimate:
        """With a percentile interval, unless the draws show no spread."""
        value = float(self.scored.metric(name)[0])
        if np.isnan(value):
            return Estimate(None)
        if not interval:
            return Estimate(value)
        parts = np.array_split(self._draws, 1 + DRAWS * len(self.bags) // MOST_WEIGHTS)
        weighed = (replace(self.scored, weights=p[:, self._patient]) for p in parts if len(p))
        drawn = np.concatenate([scored.metric(name) for scored in weighed])
        drawn = drawn[~np.isnan(drawn)]
        if len(drawn) < DRAWS / 2 or np.ptp(drawn) < 1e-12:
            return Estimate(value)
        return Estimate(value, *np.percentile(drawn, [2.5, 97.5]).tolist())

    def sensitivity(self, label: int) -> Estimate:
        return self._share(self.scored.labels == label, self._calls == label)

    def specificity(self, label: int) -> Estimate:
        return self._share(self.scored.labels != label, self._calls != label)

    def _share(self, among: np.ndarray, right: np.ndarray) -> Estimate:
        """The mean over runs, with Wilson's interval at the sample size that the draws imply.

        Percentiles would be too narrow near 0 and 1, and a single point at them.
        """
        if not among.any():
            return Estimate(None)
        weights = among / np.bincount(self.runs, among).clip(1)[self.runs]
        hits, totals = (np.bincount(self._patient, w) for w in (weights * right, weights))
        share = float(hits.sum() / totals.sum())
        drawn = self._draws @ np.c_[hits, totals]
        drawn = drawn[drawn[:, 1] > 0]
        variance, size = np.var(drawn[:, 0] / drawn[:, 1]), float(np.count_nonzero(totals))
        if variance > 1e-12 and size > 1:
            # The variance is itself an estimate, from this many patients.
            variance *= size / (size - 1) * (special.stdtrit(size - 1, 0.975) / Z) ** 2
            size = min(share * (1 - share) / variance, len(set(self.bags[among])))
        centre = (share * size + Z**2 / 2) / (size + Z**2)
        margin = Z * np.sqrt(max(0, share * (1 - share)) * size + Z**2 / 4) / (size + Z**2)
        return Estimate(share, max(0.0, centre - margin), min(1.0, centre + margin))

    @cached_property
    def _calls(self) -> np.ndarray:
        return calls(self.scored.probabilities, self.scored.thresholds)

    @cached_property
    def _patient(self) -> np.ndarray:
        return np.unique(self.patients, return_inverse=True)[1]

    @cached_property
    def _draws(self) -> np.ndarray:
        """How often each patient is drawn, within classes: (DRAWS, patients)."""
        strata = self.scored.labels[np.unique(self._patient, return_index=True)[1]]
        return _draw(tuple(strata.tolist()))


def pooled(results: Results, dataset: str) -> dict[tuple[str, ...], Pooled]:
    """Of each configuration of a dataset that has predictions."""
    classes = results.dataset(dataset)["classes"]
    rows = named_predictions(results).filter(pl.col("label").is_in(classes), dataset=dataset)
    rows = rows.with_columns(pl.col("patient_id", "run_id").rank("dense"))
    return {
        key: Pooled(
            replace(
                as_scored(own, results, dataset),
                thresholds=own["thresholds"].list.to_array(len(classes)).to_numpy(),
            ),
            *(own[column].to_numpy() for column in ("slide_id", "patient_id", "run_id")),
        )
        for key, own in rows.group_by(CONFIGURATION, maintain_order=True)
    }


@lru_cache(1)  # a dataset's configurations have the same patients
def _draw(strata: tuple[int, ...]) -> np.ndarray:
    return draw_within(np.array(strata), DRAWS).astype(float)
