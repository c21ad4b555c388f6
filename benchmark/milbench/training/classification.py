"""What is particular to classification: targets and metrics. The loss is each model's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MAIN_METRICS = ("auc", "balanced_accuracy", "accuracy", "macro_f1")
METRICS = (*MAIN_METRICS, "average_precision", "log_loss", "calibration_error")
BINARY_METRICS = ("sensitivity", "specificity")
BY_PATIENT = "patient_"
CALIBRATION_BINS = 10
LEAST_PROBABILITY = 1e-15


def targets(labels: Sequence[int], classes: int) -> np.ndarray:
    return np.eye(classes, dtype=np.float32)[list(labels)]


def metric_names(classes: Sequence[str]) -> list[str]:
    binary = BINARY_METRICS if len(classes) == 2 else ()
    return [*METRICS, *binary, *(f"f1_{name}" for name in classes)]


def lower_is_better(metric: str) -> bool:
    return metric.removeprefix(BY_PATIENT) in ("log_loss", "calibration_error")


@dataclass(frozen=True)
class Scored:
    """Predictions for some slides or patients.

    A metric is computed for each row of `weights`, which says how often each case counts: one row
    of ones for the score itself, or many for a bootstrap. Where it is undefined, it is NaN.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    classes: Sequence[str]
    positive: int | None
    weights: np.ndarray | None = None

    def metrics(self) -> dict[str, float | None]:
        values = {name: float(self.metric(name)[0]) for name in metric_names(self.classes)}
        return {name: None if np.isnan(value) else value for name, value in values.items()}

    def metric(self, name: str) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            if name.startswith("f1_"):
                return self._f1[:, self.classes.index(name.removeprefix("f1_"))]
            return getattr(self, f"_{name}")()

    def by_patient(self, patients: np.ndarray) -> "Scored":
        """Each patient, who must have one label, with the mean probabilities of their slides."""
        _, first, index, sizes = np.unique_all(patients)
        sums = np.zeros((len(first), len(self.classes)))
        np.add.at(sums, index, self.probabilities)
        weights = None if self.weights is None else self.weights[:, first]
        return Scored(
            self.labels[first], sums / sizes[:, None], self.classes, self.positive, weights
        )

    @cached_property
    def rankings(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For the positive class, or each of many: how many cases of it and of the rest pass each
        threshold, from the strictest on."""
        if self.positive is None:
            scores = dict(enumerate(self.probabilities.T))
        else:
            # A probability near 1 has lost the digits that its complement still holds.
            logs = np.log(np.maximum(self.probabilities, 1e-300))
            scores = {self.positive: logs[:, self.positive] - logs[:, 1 - self.positive]}
        found = []
        for label, score in scores.items():
            order = np.argsort(-score)
            last_of_tie = np.r_[np.diff(score[order]) != 0, True]
            weights = self._weights[:, order]
            true = (weights * (self.labels[order] == label)).cumsum(1)[:, last_of_tie]
            found.append((true, weights.cumsum(1)[:, last_of_tie] - true))
        return found

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.ones((1, len(self.labels))) if self.weights is None else self.weights

    @cached_property
    def _is_right(self) -> np.ndarray:
        return self.probabilities.argmax(1) == self.labels

    @cached_property
    def _counts(self) -> list[np.ndarray]:
        """For each class: the cases called rightly, its cases, and the cases called it."""
        actual, called = np.eye(len(self.classes))[[self.labels, self.probabilities.argmax(1)]]
        return [self._weights @ cases for cases in (actual * called, actual, called)]

    @cached_property
    def _recall(self) -> np.ndarray:
        return self._counts[0] / self._counts[1]

    @cached_property
    def _f1(self) -> np.ndarray:
        right, actual, called = self._counts
        return np.where(actual > 0, 2 * right / (actual + called), np.nan)

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return self._weights @ values / self._weights.sum(1)

    def _accuracy(self) -> np.ndarray:
        return self._mean(self._is_right)

    def _balanced_accuracy(self) -> np.ndarray:
        return self._recall.mean(1)

    def _macro_f1(self) -> np.ndarray:
        return self._f1.mean(1)

    def _sensitivity(self) -> np.ndarray:
        return self._recall[:, self.positive]

    def _specificity(self) -> np.ndarray:
        return self._recall[:, int(not self.positive)]

    def _auc(self) -> np.ndarray:
        areas = [
            (_steps(false) * (true - _steps(true) / 2)).sum(1) / (true[:, -1] * false[:, -1])
            for true, false in self.rankings
        ]
        return sum(areas, np.zeros(1)) / len(areas)

    def _average_precision(self) -> np.ndarray:
        areas = [
            (_steps(true) * true / np.maximum(true + false, 1)).sum(1)
            / np.where(false[:, -1] > 0, true[:, -1], np.nan)
            for true, false in self.rankings
        ]
        return sum(areas, np.zeros(1)) / len(areas)

    def _log_loss(self) -> np.ndarray:
        given = self.probabilities[np.arange(len(self.labels)), self.labels]
        return self._mean(-np.log(np.maximum(given, LEAST_PROBABILITY)))

    def _calibration_error(self) -> np.ndarray:
        """The mean gap between confidence and accuracy, over equal bins of confidence."""
        confidence = self.probabilities.max(1)
        bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        gaps = np.eye(CALIBRATION_BINS)[bins] * (self._is_right - confidence)[:, None]
        return np.abs(self._weights @ gaps).sum(1) / self._weights.sum(1)


def _steps(totals: np.ndarray) -> np.ndarray:
    steps = totals.copy()
    steps[:, 1:] -= totals[:, :-1]
    return steps
