"""How much each test patient moves each run's scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from milbench.analysis.predictions import RunPredictions, reweighted
from milbench.training.classification import BY_PATIENT, Scored

MOST_GROUPS = 1000
"""More patients than this are left out several at a time, which bounds time and memory."""


@dataclass(frozen=True)
class Influence:
    """Of the patients on some runs. Its sum of squares over patients is a score's variance."""

    values: dict[str, list[np.ndarray]]
    """By metric and split: configuration × seed × patient. NaN where it is undefined."""
    patients: list[np.ndarray]
    """By split, the numbers of the patients, or groups of them, on the last axis of `values`."""
    class_sizes: np.ndarray
    """How many tested patients each class has."""

    @cached_property
    def freedom(self) -> float:
        """Welch's, for a mean over classes: a rare class leaves few degrees of freedom."""
        sizes = self.class_sizes[self.class_sizes > 1].astype(float)
        return (1 / sizes).sum() ** 2 / (1 / sizes**2 / (sizes - 1)).sum() if len(sizes) else 1.0


def influence(
    runs: Iterable[RunPredictions],
    metrics: Sequence[str],
    configurations: Sequence[tuple[str, ...]],
    splits: Sequence[str],
    seeds: Sequence[int],
) -> Influence:
    runs = list(runs)
    names = sorted({name for run in runs for name in run.patients})
    numbers = {name: number for number, name in enumerate(names)}
    # Neighbouring ids often share a hospital or a class, so groups are dealt at random.
    group_of = np.random.default_rng(0).permutation(len(names)) % MOST_GROUPS
    rows = {configuration: row for row, configuration in enumerate(configurations)}
    by_split: dict[str, list[tuple[RunPredictions, np.ndarray]]] = {split: [] for split in splits}
    has_class = np.zeros((len(names), len(runs[0].scored.classes) + 1 if runs else 0), bool)
    for run in runs:
        patients = np.fromiter(map(numbers.__getitem__, run.patients), int, len(run.patients))
        has_class[patients, run.scored.labels] = True
        by_split[run.split].append((run, patients))
    values: dict[str, list[np.ndarray]] = {metric: [] for metric in metrics}
    tested = []
    for own in by_split.values():
        tested.append(np.unique(group_of[np.concatenate([p for _, p in own] or [group_of[:0]])]))
        shape = len(metrics), len(configurations), len(seeds), len(tested[-1])
        found = np.zeros(shape, np.float32)
        for run, patients in own:
            groups, index = np.unique_inverse(group_of[patients])
            place = found[:, rows[run.configuration], seeds.index(run.seed)]
            place[:, tested[-1].searchsorted(groups)] = _of_run(
                run.scored, patients, index, metrics
            )
        for metric, each in zip(metrics, found, strict=True):
            values[metric].append(each)
    return Influence(values, tested, has_class.sum(0))


def _of_run(
    scored: Scored, patients: np.ndarray, groups: np.ndarray, metrics: Sequence[str]
) -> list[np.ndarray]:
    size, found = groups.max() + 1, {}
    one_slide_each = len(patients) == size or len(patients) == len(np.unique(patients))
    asked = [metric.removeprefix(BY_PATIENT) if one_slide_each else metric for metric in metrics]
    if "auc" in asked:
        found["auc"] = _on_auc(scored, groups, size)
    if BY_PATIENT + "auc" in asked:
        first = np.unique(patients, return_index=True)[1]
        found[BY_PATIENT + "auc"] = _on_auc(scored.by_patient(patients), groups[first], size)
    if rest := [metric for metric in dict.fromkeys(asked) if metric not in found]:
        left_out = reweighted(scored, patients, groups != np.arange(size)[:, None], rest)
        defined = ~np.isnan(left_out)
        centre = np.nansum(left_out, 1, keepdims=True) / defined.sum(1, keepdims=True).clip(1)
        found |= zip(rest, (centre - left_out) * np.sqrt(1 - 1 / size), strict=True)
    return [found[metric] for metric in asked]


def _on_auc(scored: Scored, groups: np.ndarray, size: int) -> np.ndarray:
    """DeLong's placements, summed within patients. They take one sort, not one for each patient."""
    if not (known := scored.labels < len(scored.classes)).all():
        groups, scored = groups[known], scored.known
    total = np.zeros(size)
    for label, score in scored.class_scores.items():
        positive = scored.labels == label
        for own, sign in ((positive, 1), (~positive, -1)):
            present = np.count_nonzero(np.bincount(groups[own]))
            if not present or own.all():
                return np.full(size, np.nan)
            scores, rivals = score[own], np.sort(score[~own])
            beaten = rivals.searchsorted(scores) + rivals.searchsorted(scores, "right")
            moves = (beaten - beaten.sum() / len(scores)) / (2 * len(rivals) * len(scores))
            if present > 1:
                total += sign * np.bincount(groups[own], moves, size) / (1 - 1 / present) ** 0.5
            else:
                total[groups[own]] = np.nan
    return total / len(scored.class_scores)
