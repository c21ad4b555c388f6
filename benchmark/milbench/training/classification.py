"""What is particular to classification: targets and metrics. The loss is each model's own."""

from collections.abc import Sequence

import numpy as np

METRICS = ("auc", "balanced_accuracy", "accuracy", "macro_f1")
BINARY_METRICS = ("sensitivity", "specificity")


def targets(labels: Sequence[int], classes: int) -> np.ndarray:
    return np.eye(classes, dtype=np.float32)[list(labels)]


def metrics(
    labels: np.ndarray, probabilities: np.ndarray, positive: int | None
) -> dict[str, float | None]:
    """Scores over slides. One that needs a class that has no slide here is None."""
    classes = probabilities.shape[1]
    cells = np.bincount(labels * classes + probabilities.argmax(1), minlength=classes**2)
    confusion = cells.reshape(classes, classes)
    right, actual, called = confusion.diagonal(), confusion.sum(1), confusion.sum(0)

    scores: dict[str, float | None] = dict.fromkeys(METRICS + BINARY_METRICS)
    scores["accuracy"] = float(right.sum() / len(labels))
    if actual.all():
        scores["balanced_accuracy"] = float(np.mean(right / actual))
        scores["macro_f1"] = float(np.mean(2 * right / (actual + called)))
        scores["auc"] = _macro_auc(labels, probabilities)
    if positive is not None:
        for name, of in zip(BINARY_METRICS, (positive, 1 - positive), strict=True):
            scores[name] = float(right[of] / actual[of]) if actual[of] else None
    return scores


def _macro_auc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    classes = probabilities.shape[1]
    if classes == 2:
        # A probability near 1 has lost the digits that its complement still holds.
        with np.errstate(divide="ignore"):
            logs = np.log(probabilities)
        return _auc(labels == 1, logs[:, 1] - logs[:, 0])
    return float(np.mean([_auc(labels == c, probabilities[:, c]) for c in range(classes)]))


def _auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """The share of positive-negative pairs in the right order; a tie counts half."""
    negatives = np.sort(scores[~is_positive])
    below, up_to = (np.searchsorted(negatives, scores[is_positive], s) for s in ("left", "right"))
    return float((below + up_to).mean() / (2 * len(negatives)))
