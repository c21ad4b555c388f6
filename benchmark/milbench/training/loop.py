"""The one training loop."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from milbench.training.run import Run
from milbench.training.settings import Training
from milbench.training.steps import Eager, Stepper


def train(runs: Sequence[Run]) -> None:
    """Train runs of one configuration to their end, in place."""
    for run in runs:
        _train(Eager(run), run.settings)


def _train(stepper: Stepper, settings: Training) -> None:
    optimizer = _optimizer(stepper.parameters, settings)
    for epoch in range(settings.epochs):
        runs = stepper.begin_epoch()
        optimizer.param_groups[0]["lr"] = settings.learning_rate(epoch)
        losses = []
        for batches in zip_longest(*(run.batches() for run in runs)):
            losses.append(stepper.backward(batches))
            optimizer.step()
        # Losses are read once an epoch, because reading one makes the CPU wait for the GPU.
        for run, step_losses in zip(runs, torch.stack(losses, 1).tolist(), strict=True):
            run.finish_epoch(step_losses)
        if not any(run.active for run in runs):
            return


def _optimizer(parameters: Sequence[Tensor], settings: Training) -> torch.optim.Optimizer:
    lr, decay = settings.lr, settings.weight_decay
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr, momentum=0.9, nesterov=True, weight_decay=decay)
    adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return adam(parameters, lr, settings.betas, weight_decay=decay, fused=True)
