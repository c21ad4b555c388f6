"""Trains a probe, which is solved at once and takes no steps."""

from collections.abc import Iterable

import torch
from torch import Tensor

from milbench.augment.base import Unchanged
from milbench.models.probe import Means, Probe
from milbench.training.folds import NestedRun
from milbench.training.run import Run

AUGMENTED_EPOCHS = 3


class ProbeRun(NestedRun):
    def solve(self) -> None:
        bags = (self.bags[index] for index in range(len(self.bags)))
        plain = self._means((self.scaler(bag.features), bag.target) for bag in bags)
        held_out = torch.from_numpy(folds := self.inner_folds()).to(self.device)
        # Bags of Other are added to the given ones, and are never held out.
        held_out = torch.nn.functional.pad(held_out, (0, len(self.bags) - folds.shape[1]))
        means, fitted = plain, torch.cat([~held_out, held_out.new_ones(1, len(self.bags))])
        if type(self.augmentation) is not Unchanged:
            # Each fold is augmented on its own, or held-out bags would be mixed into the others.
            parts = [self._augmented(self.on_fold(Run, fold)) for fold in folds]
            parts.append(self._augmented(self))
            means = Means(*map(torch.cat, zip(plain, *parts, strict=True)))
            rows = torch.block_diag(*(held_out.new_ones(len(each.weights)) for each in parts))
            fitted = torch.cat([torch.zeros_like(fitted), rows], 1)
            held_out = torch.cat([held_out, torch.zeros_like(rows[1:])], 1)
        first, *others = (each for each in self.model.modules() if isinstance(each, Probe))
        first.solve(means, fitted, held_out)
        for member in others:
            member.load_state_dict(first.state_dict())
        self.active = False
        if self.validation is not None:
            self.kept_scores = self._validation_scores()
            self.after_validation(self)

    def _augmented(self, run: Run) -> Means:
        run.scaler = self.scaler
        drawn = (each for _ in range(AUGMENTED_EPOCHS) for step in run.batches() for each in step)
        return self._means((each.features, each.target) for each in drawn)

    def _means(self, bags: Iterable[tuple[Tensor, Tensor]]) -> Means:
        pairs = ((tiles.mean(0), target) for tiles, target in bags)
        features, targets = (torch.stack(each).double() for each in zip(*pairs, strict=True))
        sizes = targets.mean(0).clamp_min(1e-9)
        weights = targets @ (1 / sizes) if self.settings.balances else targets.sum(1)
        return Means(features, targets, weights)
