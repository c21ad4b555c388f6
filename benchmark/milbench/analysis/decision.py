"""From the members' scores to an answer. All that is fitted here is fitted on validation slides."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np

from milbench.analysis.calibration import Calibration, best_thresholds, calibrate, log_losses
from milbench.errors import Refusal
from milbench.options import Option
from milbench.training.classification import calls

TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The `decision` section of a study. Changing it trains nothing again."""

    combine: Annotated[Literal["mean", "median"], Option("of the members' scores")] = "mean"
    keep_best: Annotated[
        int | None, Option("members to keep, by class-balanced validation log loss", ge=1)
    ] = None
    calibration: Annotated[
        Literal["none", "temperature", "logistic"], Option("of each member's logits")
    ] = "none"
    thresholds: Annotated[bool, Option("choose those of the best balanced accuracy")] = False
    other: Annotated[
        Literal["none", "entropy", "variance", "both", "top_score", "trained"],
        Option("the rule that answers Other"),
    ] = "none"
    other_quantile: Annotated[
        float, Option("the share of validation slides that a rule's limit lets pass", gt=0, le=1)
    ] = 0.95
    min_top_score: Annotated[
        float | None, Option("a fixed limit for top_score, in place of the quantile", gt=0, lt=1)
    ] = None

    @property
    def fitted(self) -> list[str]:
        """The options that need a validation part."""
        given = self.other in ("none", "trained") or (
            self.other == "top_score" and self.min_top_score
        )
        needs = {
            "keep_best": self.keep_best,
            "calibration": self.calibration != "none",
            "thresholds": self.thresholds,
            "other": not given,
        }
        return [name for name, needed in needs.items() if needed]


@dataclass(frozen=True)
class Verdict:
    probabilities: np.ndarray
    """(slides, C), of the known classes."""
    scores: np.ndarray
    """As the members gave them: not calibrated or normalised, and with any trained Other."""
    variance: np.ndarray
    """Between the members of a run."""
    thresholds: np.ndarray
    """(C,). The class that passes its threshold by the largest factor is called."""
    limits: dict[str, float]
    variance_between_runs: np.ndarray | float = 0.0

    @property
    def calls(self) -> np.ndarray:
        return calls(self.probabilities, self.thresholds)

    @cached_property
    def measures(self) -> dict[str, np.ndarray]:
        """What the rules set limits on. More means less sure."""
        p = self.probabilities
        entropy = -(p * np.log(p)).sum(1) / np.log(p.shape[1])
        top = self.scores[:, : p.shape[1]].max(1)
        return {"entropy": entropy, "variance": self.variance, "top_score": 1 - top}

    @property
    def uncertainty(self) -> dict[str, np.ndarray]:
        variance, top = self.variance + self.variance_between_runs, 1 - self.measures["top_score"]
        return self.measures | {"variance": variance, "top_score": top}

    @cached_property
    def doubts(self) -> dict[str, np.ndarray]:
        """For each rule that can be applied, its measure over its limit: above 1 is Other."""
        found = {rule: self.measures[rule] / max(at, TINY) for rule, at in self.limits.items()}
        if "variance" in found:
            found["both"] = np.maximum(found["entropy"], found["variance"])
        if self.scores.shape[1] > self.probabilities.shape[1]:
            found["trained"] = self.scores[:, -1] / np.maximum(self.scores[:, :-1].max(1), TINY)
        return found

    def is_other(self, rule: str) -> np.ndarray:
        return self.doubts[rule] > 1 if rule != "none" else np.zeros(len(self.probabilities), bool)


class Judge:
    """A decision, fitted on (slides, members, outputs) scores of validation slides, if any."""

    def __init__(
        self, decision: Decision, classes: int, scores: np.ndarray, labels: np.ndarray
    ) -> None:
        members = scores.shape[1]
        if decision.fitted and len(set(labels.tolist())) < classes:
            raise Refusal(f"`{decision.fitted[0]}` needs validation slides of every class.")
        self.decision, self.classes = decision, classes
        self.size = min(members, decision.keep_best or members)
        self.members: np.ndarray | slice = slice(None)
        self._calibration: Calibration | None = None
        self._thresholds = np.full(classes, 1 / classes)
        self._limits: dict[str, float] = {}
        self.losses = np.empty(0)
        """Each member's class-balanced log loss."""
        if len(labels):
            self._fit(scores, labels)
        if decision.min_top_score:
            self._limits["top_score"] = 1 - decision.min_top_score

    def __call__(self, scores: np.ndarray) -> Verdict:
        combine = getattr(np, self.decision.combine)  # mean or median
        kept = scores[:, self.members]
        members = _normalised(kept[..., : self.classes])
        if self._calibration is not None:
            members = self._calibration(members)
        probabilities, variance = _normalised(combine(members, 1)), members.var(1).mean(1)
        return Verdict(probabilities, combine(kept, 1), variance, self._thresholds, self._limits)

    def _fit(self, scores: np.ndarray, labels: np.ndarray) -> None:
        decision, members = self.decision, _normalised(scores[..., : self.classes])
        self.losses = log_losses(members, labels)
        if decision.keep_best:
            self.members = np.sort(np.argsort(self.losses, kind="stable")[: decision.keep_best])
        if decision.calibration != "none":
            self._calibration = calibrate(decision.calibration, members[:, self.members], labels)
        verdict = self(scores)
        if decision.thresholds:
            self._thresholds = best_thresholds(verdict.probabilities, labels)
        for rule, values in verdict.measures.items():
            if rule != "variance" or self.size > 1:
                self._limits[rule] = float(np.quantile(values, decision.other_quantile))


def pooled(verdicts: list[Verdict], weights: list[int]) -> Verdict:
    """Of runs from several splits, with the means of their thresholds and limits.

    No validation slide was held out of all runs, so nothing says how much runs may differ. The
    rule on variance therefore stays within runs; those on entropy and the top score span them.
    """

    def mean(name: str) -> np.ndarray:
        return np.average([getattr(verdict, name) for verdict in verdicts], 0, weights)

    limits = {}
    for rule in dict.fromkeys(rule for verdict in verdicts for rule in verdict.limits):
        # A run with one member left has no variance, and no limit on it.
        limits[rule] = float(np.average([v.limits.get(rule, 0) for v in verdicts], 0, weights))
    probabilities = mean("probabilities")
    gaps = [np.square(verdict.probabilities - probabilities).mean(1) for verdict in verdicts]
    between = np.average(gaps, 0, weights)
    return Verdict(
        probabilities, mean("scores"), mean("variance"), mean("thresholds"), limits, between
    )


def best_across(decision: Decision, judges: list[Judge], count: int) -> list[Decision | None]:
    """Each run's decision, if only the best `count` members of all runs together are to stay."""
    if not all(len(judge.losses) for judge in judges):
        raise Refusal("choosing the best members needs a validation part, and this model had none.")
    owners = np.repeat(range(len(judges)), [len(judge.losses) for judge in judges])
    best = np.argsort(np.concatenate([judge.losses for judge in judges]), kind="stable")[:count]
    kept = np.bincount(owners[best], minlength=len(judges)).tolist()
    return [replace(decision, keep_best=members) if members else None for members in kept]


def _normalised(scores: np.ndarray) -> np.ndarray:
    floored = np.maximum(scores, 1e-300)
    return floored / floored.sum(-1, keepdims=True)
