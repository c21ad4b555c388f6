"""The paired test: the variance between patients, and what retraining adds to it.

docs/statistics.md has the formula. `experiments.false_winners` measures its level and power.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from milbench.analysis.intervals import NOTHING, t_test

PATIENTS, RETRAINING, CORRECTED_T = "patients", "patients and retraining", "corrected t"
FIXED_OVERLAP = 4.0
"""Training parts that share four fifths of a cohort show a quarter of the variance of new ones."""
LEAST_INSTABILITY, CLEAR_SIGNAL = 0.45, 10.0
"""Chosen by simulation. One pass over the patients cannot show how unstable a learner is."""


@dataclass(frozen=True)
class Sample:
    """One metric of one dataset's runs."""

    scores: np.ndarray
    """Configuration × split × seed, and NaN for a run that has none."""
    influence: list[np.ndarray]
    """By split: configuration × seed × patient."""
    patients: list[np.ndarray]
    """By split, the number of each patient on that last axis."""
    resampled: np.ndarray
    """Like `scores`: whether the run's influence is known."""
    instability: np.ndarray
    """By configuration, the share of the patients' variance that may come from training."""
    n_train: np.ndarray
    n_test: np.ndarray
    """By split."""
    freedom: float
    fixed: bool
    """Whether every split tests the same slides."""

    def averaged(self, effects: Sequence[tuple[np.ndarray, np.ndarray]]) -> Self:
        """Two rows for each effect: the means of its two sides, over the runs that are paired."""
        scores, resampled, instability = [], [], []
        influence: list[list[np.ndarray]] = [[] for _ in self.influence]
        for sides in effects:
            paired = ~np.isnan(self.scores[sides[0]] - self.scores[sides[1]])
            weights = paired / paired.sum(0).clip(1)
            for rows in sides:
                mean = np.nansum(weights * self.scores[rows], 0)
                scores.append(np.where(paired.any(0), mean, np.nan))
                resampled.append((self.resampled[rows] | ~paired).all(0))
                instability.append(self.instability[rows].mean())
                for split, values in enumerate(self.influence):
                    influence[split].append(
                        np.einsum("cs,csp->sp", weights[:, split], values[rows])
                    )
        return replace(
            self,
            scores=np.array(scores),
            influence=list(map(np.array, influence)),
            resampled=np.array(resampled),
            instability=np.array(instability),
        )


def assumed_instability(auc: Sample) -> np.ndarray:
    """All that a learner near chance predicts is noise from its training part."""
    present = ~np.isnan(auc.scores)
    weights = present / present.sum((1, 2), keepdims=True).clip(1)
    total = np.zeros((len(weights), _patients_in(auc)))
    for split, (values, patients) in enumerate(zip(auc.influence, auc.patients, strict=True)):
        total[:, patients] += np.einsum("cs,csp->cp", weights[:, split], values)
    lead = np.nansum(weights * (auc.scores - 0.5), (1, 2))
    signal = lead / np.linalg.norm(total, axis=1).clip(NOTHING)
    return np.clip(1 - signal / CLEAR_SIGNAL, LEAST_INSTABILITY, 1)


def paired_tests(sample: Sample, first: np.ndarray, second: np.ndarray) -> pl.DataFrame:
    """A row for each `first` less `second`, which are rows of the sample, on the runs of both.

    `floor` is the error that no number of further splits would go below.
    """
    present = ~np.isnan(sample.scores)
    patterns, pattern = np.unique(present, axis=0, return_inverse=True)
    kinds = np.sort([pattern[first], pattern[second]], 0)
    kind = kinds[0] * len(patterns) + kinds[1]
    found = np.full((len(Estimate._fields), len(first)), np.nan)
    for each in np.unique(kind):
        pairs = np.flatnonzero(kind == each)
        if (shared := present[first[pairs[0]]] & present[second[pairs[0]]]).any():
            found[:, pairs] = _estimate(sample, first[pairs], second[pairs], shared)
    estimate = Estimate(*found)
    resampled = np.where(estimate.runs > 1, RETRAINING, PATIENTS)
    return pl.DataFrame(
        {
            "difference": estimate.difference,
            "splits": np.nan_to_num(estimate.splits).astype(int),
            **t_test(estimate.difference, np.sqrt(estimate.variance), estimate.freedom),
            "freedom": estimate.freedom,
            "floor": np.sqrt(estimate.floor),
            "method": np.where(estimate.resampled == 1, resampled, CORRECTED_T),
        },
        nan_to_null=True,
    ).with_columns(pl.when(pl.col("p").is_not_null()).then(pl.col("method", "freedom")))


class Estimate(NamedTuple):
    difference: np.ndarray
    variance: np.ndarray
    freedom: np.ndarray
    floor: np.ndarray
    resampled: np.ndarray
    splits: np.ndarray
    runs: np.ndarray


class Spread(NamedTuple):
    """Each pair's mean difference, and the variances of its differences."""

    difference: np.ndarray
    between_splits: np.ndarray
    between_seeds: np.ndarray
    patients_in_mean: np.ndarray
    """What resampling patients, the same ones in every split, does to the mean over splits."""
    patients_in_split: np.ndarray
    """And what it does to a single split."""
    patients_in_seeds: np.ndarray
    """The part of `between_seeds` that resampling patients explains."""
    overlap: float
    """The share of test patients that two splits have in common. The two may be one split."""


def _estimate(
    sample: Sample, first: np.ndarray, second: np.ndarray, shared: np.ndarray
) -> Estimate:
    spread, used = _spread(sample, first, second, shared), shared.any(1)
    splits, runs = int(used.sum()), int(shared.sum())
    per_seed = (1 / shared[used].sum(1)).mean()
    n_train, n_test = sample.n_train[used].mean(), sample.n_test[used].mean()
    ratio = FIXED_OVERLAP if sample.fixed else n_test / n_train
    in_mean, in_split = spread.patients_in_mean, spread.patients_in_split
    share = 1.0 if sample.fixed else min(n_test / (n_test + n_train), spread.overlap)

    # Of `in_split`, the part that a patient keeps whichever split tests them.
    in_seeds = per_seed * spread.patients_in_seeds
    lasting = trained = (in_split - in_seeds).clip(0)
    changing = trained
    if (repeated := spread.overlap - 1 / splits) > 1e-9:
        lasting = ((in_mean - in_split / splits) / repeated).clip(0, trained)
        changing = trained - lasting
    # Patients train each other's models, so their errors go together: at worst it doubles the
    # variance. Repeats put a bound on that, since they show how much a prediction can change.
    instability = (sample.instability[first] + sample.instability[second]) / 2
    coupling = np.minimum(instability * share * trained, changing) * (not sample.fixed)

    # Retraining adds whatever spread between seeds, and between splits, patients do not explain.
    seeds = per_seed * (spread.between_seeds - spread.patients_in_seeds).clip(0)
    explained = (in_split - in_mean) * splits / max(splits - 1, 1) + seeds
    excess = (spread.between_splits - explained).clip(0)
    parts = [
        (in_mean + coupling, sample.freedom),
        (seeds / splits, max(runs - splits, 1)),
        (excess * (1 / splits + ratio), max(splits - 1, 1)),
    ]
    variance = np.sum([part for part, _ in parts], 0)
    # Satterthwaite's degrees of freedom
    shares = np.sum([(part / variance.clip(NOTHING**2)) ** 2 / df for part, df in parts], 0)
    freedom = 1 / shares.clip(1 / sum(df for _, df in parts))
    floor = share * lasting + coupling + excess * ratio

    known = sample.resampled[:, shared].all(1)
    resampled = known[first] & known[second]
    corrected = np.nan if sample.fixed or splits == 1 else spread.between_splits
    return Estimate(
        spread.difference,
        np.where(resampled, variance, corrected * (1 / splits + ratio)),
        np.where(resampled, freedom, splits - 1),
        np.where(resampled, floor if splits > 1 else np.nan, corrected * ratio),
        resampled,
        np.full(len(first), splits),
        np.full(len(first), runs),
    )


def _spread(sample: Sample, first: np.ndarray, second: np.ndarray, shared: np.ndarray) -> Spread:
    """From products of the configurations' rows, which cost little even for all their pairs."""
    rows, (first, second) = np.unique_inverse(np.array([first, second]))

    def products(values: np.ndarray) -> np.ndarray:
        flat = (values - values[0]).reshape(len(rows), -1)  # what all rows share would only cancel
        return flat @ flat.T

    def of_pairs(sums: np.ndarray, freedom: int) -> np.ndarray:
        squares = sums[first, first] + sums[second, second] - 2 * sums[first, second]
        rounding = 1e-12 * (sums[first, first] + sums[second, second])
        return np.where(squares > rounding, squares, 0) / max(freedom, 1)

    used = np.flatnonzero(shared.any(1))
    means = np.empty((len(rows), len(used)))
    total, tested = np.zeros((len(rows), _patients_in(sample))), np.zeros(_patients_in(sample))
    in_split, in_seeds, between_seeds = np.zeros((3, len(rows), len(rows)))
    for column, split in enumerate(used):
        scores = sample.scores[rows, split][:, shared[split]]
        values = sample.influence[split][rows][:, shared[split]].astype(float)
        means[:, column], mean = scores.mean(1), values.mean(1)
        total[:, sample.patients[split]] += mean / len(used)
        tested[sample.patients[split]] += 1
        in_split += products(mean)
        if scores.shape[1] > 1:
            between_seeds += products(scores - means[:, column, None])
            in_seeds += products(values - mean[:, None])
    seed_freedom, centre = shared.sum() - len(used), means.mean(1)
    return Spread(
        centre[first] - centre[second],
        of_pairs(products(means - centre[:, None]), len(used) - 1),
        of_pairs(between_seeds, seed_freedom),
        of_pairs(products(total), 1),
        of_pairs(in_split, len(used)),
        of_pairs(in_seeds, seed_freedom),
        tested @ tested / max(tested.sum() * len(used), 1),
    )


def _patients_in(sample: Sample) -> int:
    return max((int(own.max(initial=-1)) + 1 for own in sample.patients), default=0)
