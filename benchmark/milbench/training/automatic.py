"""Runs whose length milbench decides, from the training part alone.

A pilot holds out a fifth of the training patients, and trains until their loss stops falling. The
run then trains on all of them for as long as was best, and takes the pilot's calibration. Both are
scored with an average of their recent weights, which makes the exact length matter much less.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from milbench.models import Model
from milbench.training.batches import Example
from milbench.training.calibration import Calibration, softened
from milbench.training.folds import NestedRun
from milbench.training.run import Run
from milbench.training.settings import Training

VERSION = 1  # raise it when these rules change
# Lengths are in bags, because what a model has learned depends on its steps and not on epochs.
FEWEST_BAGS, MOST_BAGS, MOST_EPOCHS = 600, 10_000, 20
PATIENCE, LEAST_PATIENCE = 0.5, 1000
"""A pilot goes on beyond its best length by this share of it, and by this many bags."""
USUAL_BAGS, NEAR_CHANCE = 2000, 0.95
"""While its loss is this near to that of the prior, it tells no length from another."""
FITTED = 0.05
"""At this share of its first training loss, a model has had time enough, whatever the above say."""
LEAST_GAIN, LEAST_GAIN_IN_PATIENTS = 0.003, 0.2
"""What longer training has to save of the prior's loss: a share, and a part of one patient's."""
AVERAGE_EVERY, RECENCY = 4, 3


class Averaged(Run):
    """Keeps an average of its weights, in which those after step t count as t ** RECENCY."""

    progress = (*Run.progress, "bags_seen", "_steps_taken", "_average")
    bags_seen = _steps_taken = 0
    _average: list[Tensor] | None = None

    def batches(self) -> Iterator[list[Example]]:
        for batch in super().batches():
            yield batch
            self.bags_seen, self._steps_taken = self.bags_seen + len(batch), self._steps_taken + 1
            if self._steps_taken % AVERAGE_EVERY == 0:
                self._add_to_average()

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._average = self._average and [each.to(self.device) for each in self._average]

    def _resolved(self, settings: Training, model: Model) -> Training:
        return replace(settings, lr=settings.lr or model.usual_lr)

    @torch.no_grad()
    def _add_to_average(self) -> None:
        weights: list[Tensor] = list(self.model.parameters())
        self._average = self._average or [weight.clone() for weight in weights]
        share = (1 + RECENCY) / (self._steps_taken / AVERAGE_EVERY + RECENCY)
        torch._foreach_lerp_(self._average, weights, share)

    @torch.no_grad()
    def _swap_with_average(self) -> None:
        """In place, because stacks and CUDA graphs hold on to the weights' memory."""
        for weight, average in zip(self.model.parameters(), self._average or (), strict=False):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)


class Pilot(Averaged):
    progress = (*Averaged.progress, "best_bags", "_best_loss")
    best_bags, _best_loss = 0, math.inf

    def calibrated(self, scores: Tensor) -> tuple[Calibration, float]:
        assert self.validation is not None
        targets = softened(self.validation.targets.cpu(), self._patients())
        weights, sigmoid_head = self._validation_weights(), self.settings.head == "sigmoid"
        return Calibration.fit(scores, targets, weights, self._prior(), sigmoid_head)

    def _patients(self) -> int:
        assert self.validation is not None
        return len(set(self.validation.patients)) or len(self.validation.slides)

    def _prior(self) -> Tensor:
        sizes = self.train.targets.sum(0).cpu()
        return (
            torch.ones_like(sizes) / len(sizes) if self.settings.balances else sizes / sizes.sum()
        )

    def _end_epoch(self, epoch: int) -> None:
        self._swap_with_average()
        scores = self._validation_scores()
        self._swap_with_average()
        if not math.isfinite(loss := self.calibrated(scores)[1]):
            return self._fail(f"the held-out loss became {loss} in epoch {epoch}")
        self.history["val_loss"].append(loss)
        seen, chance = self.bags_seen, self.calibrated(self._prior().expand_as(scores))[1]
        least_gain = chance * max(LEAST_GAIN, LEAST_GAIN_IN_PATIENTS / self._patients())
        unlearned = self._best_loss > NEAR_CHANCE * chance and self.best_bags < USUAL_BAGS
        fitted = self.history["train_loss"][-1] < FITTED * self.history["train_loss"][0]
        better = loss < self._best_loss - least_gain or (unlearned and not fitted)
        if better and (fitted or seen >= FEWEST_BAGS):
            self.best_bags, self._best_loss = seen, loss
            self.kept_epoch, self.kept_scores = epoch, scores
        patience = max(PATIENCE * self.best_bags, LEAST_PATIENCE)
        stalled = self.best_bags and seen >= self.best_bags + patience
        self.active = not (stalled or (seen >= MOST_BAGS and epoch >= MOST_EPOCHS))
        return None


class AutomaticRun(Averaged, NestedRun):
    _length: int | None = None

    def pilot(self) -> Pilot | None:
        """None if no patient can be spared."""
        folds = self.inner_folds()
        return self.on_fold(Pilot, folds[0]) if len(folds) else None

    def follow(self, pilot: Pilot) -> None:
        self.failure, self.active = pilot.failure, not pilot.failure
        if self.active:
            self._length, self.history["val_loss"] = pilot.best_bags, pilot.history["val_loss"]
            self.calibrate(pilot.calibrated(pilot.kept_scores)[0])

    def _end_epoch(self, epoch: int) -> None:
        """It ends with the epoch that is nearest to its length."""
        self.kept_epoch = epoch
        self.active = self.bags_seen * (1 + 0.5 / epoch) < (self._length or USUAL_BAGS)
        if not self.active:
            self._swap_with_average()
