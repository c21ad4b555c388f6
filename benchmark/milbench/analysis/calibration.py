"""Calibrators and decision thresholds, for (slides, members, C) probabilities."""

from typing import NamedTuple

import numpy as np

from milbench.training.classification import CALIBRATION_BINS, LEAST_PROBABILITY, Scored, calls

THRESHOLD_ROUNDS = 5


class Calibration(NamedTuple):
    """An affine map of each member's logits."""

    weights: np.ndarray
    """(members, C, C)"""
    biases: np.ndarray

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        return _softmax(
            np.einsum("smc,mkc->smk", _logits(probabilities), self.weights) + self.biases
        )


def calibrate(method: str, probabilities: np.ndarray, labels: np.ndarray) -> Calibration:
    fit = _temperature if method == "temperature" else _logistic
    fits = [fit(logits, labels) for logits in _logits(probabilities).swapaxes(0, 1)]
    return Calibration(*map(np.array, zip(*fits, strict=True)))


def log_losses(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each member's, with every class counting the same."""
    given = np.maximum(probabilities[np.arange(len(labels)), :, labels], LEAST_PROBABILITY)
    return np.average(-np.log(given), 0, 1 / np.bincount(labels)[labels])


def best_thresholds(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Those of the highest balanced accuracy, found a class at a time. With two it is exact."""
    logits, worth = _logits(probabilities), 1 / np.bincount(labels)[labels]
    classes = probabilities.shape[1]
    bars = np.zeros(classes)
    for own in list(range(classes)) * THRESHOLD_ROUNDS:
        rivals = np.where(np.arange(classes) == own, -np.inf, logits - bars)
        leads = logits[:, own] - rivals.max(1)
        gains = worth * ((labels == own).astype(float) - (labels == rivals.argmax(1)))
        values, places = np.unique(leads, return_inverse=True)
        # A bar below values[i] calls that slide, and all with a larger lead, of this class.
        totals = np.r_[np.bincount(places, gains)[::-1].cumsum()[::-1], 0]
        candidates = np.r_[values[0] - 1, (values[:-1] + values[1:]) / 2, values[-1] + 1]
        now = gains[calls(probabilities, _softmax(bars)) == own].sum()
        if totals.max() > now + 1e-9:
            best = candidates[totals > totals.max() - 1e-9]
            bars[own] = best[np.abs(best - bars[own]).argmin()]
    return _softmax(bars)


class Reliability(NamedTuple):
    """A value for each bin of probability that holds a prediction."""

    predicted: np.ndarray
    observed: np.ndarray
    predictions: np.ndarray


def reliability(scored: Scored) -> Reliability:
    """Of the positive class's probability or, among more classes, of the likeliest one's."""
    rows = np.arange(len(scored.labels))
    about = scored.probabilities.argmax(1) if scored.positive is None else scored.positive
    stated = scored.probabilities[rows, about]
    bins = np.minimum(stated * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    sizes = np.bincount(bins)
    predicted, observed = (
        np.bincount(bins, values) / sizes.clip(1) for values in (stated, scored.labels == about)
    )
    return Reliability(*(each[sizes > 0] for each in (predicted, observed, sizes)))


def _temperature(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy import optimize, special

    # Platt's targets: on a validation part without errors, hard ones would sharpen without end.
    classes, sizes = logits.shape[1], np.bincount(labels)[labels, None]
    targets = (sizes * np.eye(classes)[labels] + 1) / (sizes + classes)

    def cost(log_scale: float) -> float:
        return -(targets * special.log_softmax(logits * np.exp(log_scale), 1)).sum()

    scale = np.exp(optimize.minimize_scalar(cost, bounds=(-7, 7)).x)
    return scale * np.eye(classes), np.zeros(classes)


def _logistic(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.linear_model import LogisticRegression

    # Scaled, so that the penalty does not flatten a member whose logits happen to be small.
    spread = max(float(logits.std(0).mean()), 1e-9)
    fitted = LogisticRegression(max_iter=1000).fit(logits / spread, labels)
    weights, biases = fitted.coef_ / spread, fitted.intercept_
    if len(weights) == 1:  # of two classes, it models the second alone
        return np.r_[0 * weights, weights], np.r_[0, biases]
    return weights, biases


def _logits(probabilities: np.ndarray) -> np.ndarray:
    logs = np.log(np.maximum(probabilities, 1e-45))
    return logs - logs.mean(-1, keepdims=True)


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)
