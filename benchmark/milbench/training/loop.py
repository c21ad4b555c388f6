"""The one training loop."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch

from milbench.training.optimizer import Optimizer
from milbench.training.run import Run
from milbench.training.settings import Training
from milbench.training.stack import Stack
from milbench.training.stack_size import stack_size, stacks
from milbench.training.steps import Eager, Stepper


def train(runs: Sequence[Run], memory_share: float = 1.0) -> None:
    """Train runs of one configuration to their end, in place, stacked where that is faster.

    A stack on a GPU is sized to `memory_share` of the card.
    """
    first, device = runs[0], runs[0].device.type
    memory = math.inf
    if device == "cuda":
        memory = memory_share * torch.cuda.get_device_properties(first.device).total_memory
    tiles = [first.settings.tiles_per_step(len(slide.features)) for slide in first.train.slides]
    size = stack_size(first.model, tiles, first.train.slides[0].features.shape[1], device, memory)
    for group in stacks(runs, size, device):
        # On a GPU even a stack of one pays, through its CUDA graph.
        stacked = len(group) > 1 or (size and device == "cuda")
        fit(Stack(group) if stacked else Eager(group[0]), first.settings)


def fit(stepper: Stepper, settings: Training) -> None:
    optimizer = Optimizer(stepper.parameters, settings)
    for epoch in range(settings.epochs):
        runs = stepper.begin_epoch()
        lr = settings.learning_rate(epoch)
        losses = []
        for batches in zip_longest(*(run.batches() for run in runs)):
            losses.append(stepper.backward(batches))
            optimizer.step(lr)
        # Losses are read once an epoch, because reading one makes the CPU wait for the GPU.
        for run, step_losses in zip(runs, torch.stack(losses, 1).tolist(), strict=True):
            run.finish_epoch(step_losses)
        if not any(run.active for run in runs):
            return
