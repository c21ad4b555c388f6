"""What is particular to classification: targets and metrics. The loss is each model's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

MAIN_METRICS = ("auc", "balanced_accuracy", "accuracy", "macro_f1")
METRICS = (*MAIN_METRICS, "average_precision", "log_loss", "calibration_error")
BINARY_METRICS = ("sensitivity", "specificity")
OTHER = "Other"
RULES = ("entropy", "variance", "both", "top_score", "trained")
WITH_OTHER, OTHER_AUC = "balanced_accuracy_with_other", "other_auc"
OTHER_METRICS = (WITH_OTHER, *(f"{m}_{rule}" for m in (WITH_OTHER, OTHER_AUC) for rule in RULES))
BY_PATIENT = "patient_"
CALIBRATION_BINS = 10
LEAST_PROBABILITY = 1e-15


def targets(labels: Sequence[int], classes: int) -> np.ndarray:
    return np.eye(classes, dtype=np.float32)[list(labels)]


def calls(probabilities: np.ndarray, thresholds: np.ndarray | None) -> np.ndarray:
    return (probabilities if thresholds is None else probabilities / thresholds).argmax(1)


def metric_names(classes: Sequence[str], with_other: bool = False) -> list[str]:
    binary = BINARY_METRICS if len(classes) == 2 else ()
    return [*METRICS, *binary, *(f"f1_{name}" for name in classes), *OTHER_METRICS * with_other]


def lower_is_better(metric: str) -> bool:
    return metric.removeprefix(BY_PATIENT) in ("log_loss", "calibration_error")


@dataclass(frozen=True)
class Scored:
    """Predictions for some slides or patients.

    A metric is computed for each row of `weights`, which says how often each case counts: one row
    of ones for the score itself, or many for a bootstrap. Where it is undefined, it is NaN.
    The label after the last class is Other. Only OTHER_METRICS count such cases.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    classes: Sequence[str]
    positive: int | None
    weights: np.ndarray | None = None
    thresholds: np.ndarray | None = None
    doubts: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each rule: above 1, it calls the case Other."""
    rule: str = "none"

    @cached_property
    def known(self) -> "Scored":
        """Without the cases of Other."""
        rows = self.labels < len(self.classes)
        weights = None if self.weights is None else self.weights[:, rows]
        own = self.labels[rows], self.probabilities[rows], self.classes, self.positive
        return Scored(*own, weights, self.thresholds)

    def metrics(self, with_other: bool = False) -> dict[str, float | None]:
        names = metric_names(self.classes, with_other or self._has_other)
        values = {name: float(self.metric(name)[0]) for name in names}
        return {name: None if np.isnan(value) else value for name, value in values.items()}

    def metric(self, name: str) -> np.ndarray:
        if name in OTHER_METRICS:
            return self._other_metric(name)
        if self._has_other:
            return self.known.metric(name)
        if not len(self.labels):
            return np.full(len(self._weights), np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            if name.startswith("f1_"):
                return self._f1[:, self.classes.index(name.removeprefix("f1_"))]
            return getattr(self, f"_{name}")()

    def by_patient(self, patients: np.ndarray) -> "Scored":
        """Each patient, who must have one label, with the mean probabilities of their slides."""
        _, first, index, sizes = np.unique_all(patients)

        def mean(values: np.ndarray) -> np.ndarray:
            sums = np.zeros((len(first), *values.shape[1:]))
            np.add.at(sums, index, values)
            return (sums.T / sizes).T

        return replace(
            self,
            labels=self.labels[first],
            probabilities=mean(self.probabilities),
            weights=None if self.weights is None else self.weights[:, first],
            doubts={rule: mean(doubts) for rule, doubts in self.doubts.items()},
        )

    @cached_property
    def class_scores(self) -> dict[int, np.ndarray]:
        """What cases are ranked by: for the positive class, or for each of many."""
        if self.positive is None:
            return dict(enumerate(self.probabilities.T))
        # A probability near 1 has lost the digits that its complement still holds.
        logs = np.log(np.maximum(self.probabilities, 1e-300))
        return {self.positive: logs[:, self.positive] - logs[:, 1 - self.positive]}

    @cached_property
    def rankings(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each of `class_scores`: how many cases of the class and of the rest pass each
        threshold, from the strictest on."""
        found = []
        for label, score in self.class_scores.items():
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
    def _has_other(self) -> bool:
        return bool((self.labels == len(self.classes)).any())

    @cached_property
    def _calls(self) -> np.ndarray:
        return calls(self.probabilities, self.thresholds)

    def _other_metric(self, name: str) -> np.ndarray:
        kind = WITH_OTHER if name.startswith(WITH_OTHER) else OTHER_AUC
        rule, other = name.removeprefix(kind)[1:] or self.rule, len(self.classes)
        if rule != "none" and rule not in self.doubts:
            return np.full(len(self._weights), np.nan)
        doubts = self.doubts.get(rule, np.zeros(len(self.labels)))
        if kind == OTHER_AUC:
            labels, odds = (self.labels == other).astype(int), np.c_[np.ones_like(doubts), doubts]
            return Scored(labels, odds, ("known", OTHER), 1, self.weights).metric("auc")
        answers = np.eye(other + 1)[np.where(doubts > 1, other, self._calls)]
        classes = [*self.classes, OTHER]
        with np.errstate(invalid="ignore"):
            recall = Scored(self.labels, answers, classes, None, self.weights)._recall
        # Where no case is Other, answering Other can only be wrong.
        return recall[:, : other + self._has_other].mean(1)

    @cached_property
    def _counts(self) -> list[np.ndarray]:
        """For each class: the cases called rightly, its cases, and the cases called it."""
        actual, called = np.eye(len(self.classes))[[self.labels, self._calls]]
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
        return self._mean(self._calls == self.labels)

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
        is_right = self.probabilities.argmax(1) == self.labels
        gaps = np.eye(CALIBRATION_BINS)[bins] * (is_right - confidence)[:, None]
        return np.abs(self._weights @ gaps).sum(1) / self._weights.sum(1)


def _steps(totals: np.ndarray) -> np.ndarray:
    steps = totals.copy()
    steps[:, 1:] -= totals[:, :-1]
    return steps
