"""The one training loop."""

import math
from collections.abc import Sequence
from itertools import count, zip_longest
from pathlib import Path

import torch

from milbench.models import Model
from milbench.models.probe import Probe
from milbench.storage import content_key
from milbench.training.automatic import AutomaticRun
from milbench.training.checkpoints import Checkpoint
from milbench.training.optimizer import Optimizer
from milbench.training.replay import Replay
from milbench.training.run import Run
from milbench.training.settings import Training
from milbench.training.solving import ProbeRun
from milbench.training.stack import Stack
from milbench.training.stack_size import is_replayed, stack_size, stacks
from milbench.training.steps import Eager, Stepper


def kind_of_run(model: type[Model], settings: Training) -> type[Run]:
    if issubclass(model, Probe):
        return ProbeRun
    return AutomaticRun if settings.is_automatic else Run


def train(runs: Sequence[Run], memory_share: float = 1.0, checkpoints: Path | None = None) -> None:
    """Train runs of one configuration to their end, in place, stacked where that is faster.

    A stack on a GPU is sized to `memory_share` of the card. Long runs keep their state in the
    folder `checkpoints`, and go on from there.
    """
    for run in runs:
        if isinstance(run, ProbeRun):
            run.solve()
    piloted = {run: p for run in runs if isinstance(run, AutomaticRun) and (p := run.pilot())}
    _step_all(list(piloted.values()), memory_share, checkpoints and checkpoints / "pilots")
    while piloted:
        AutomaticRun.follow(*piloted.popitem())
    _step_all([run for run in runs if run.active], memory_share, checkpoints)


def _step_all(runs: Sequence[Run], memory_share: float, checkpoints: Path | None) -> None:
    if not runs:
        return
    first, device = runs[0], runs[0].device.type
    memory = math.inf
    if device == "cuda":
        memory = memory_share * torch.cuda.get_device_properties(first.device).total_memory
    tiles = [first.settings.tiles_per_step(slide.tiles) for slide in first.train.slides]
    size = stack_size(first.model, tiles, first.train.slides[0].features.shape[1], device, memory)
    replayed = is_replayed(first.model, tiles, first.settings, device)
    if replayed := replayed and torch.cuda.is_bf16_supported(including_emulation=False):
        size = 0
    for group in stacks(runs, size, device):
        # On a GPU even a stack of one pays, through its CUDA graph.
        stacked = len(group) > 1 or (size and device == "cuda")
        stepper = Stack(group) if stacked else (Replay if replayed else Eager)(group[0])
        # Which runs share a stack depends on the card, and a retry may get another.
        name = f"{content_key([run.torch_seed for run in group], device)}.pt"
        fit(stepper, first.settings, Checkpoint(checkpoints / name) if checkpoints else None)


def fit(stepper: Stepper, settings: Training, checkpoint: Checkpoint | None = None) -> None:
    optimizer = Optimizer(stepper.parameters, settings)
    stepper.begin_epoch()  # a stack ties its members' weights to its own
    done = checkpoint.restore(stepper.runs, optimizer) if checkpoint else 0
    for epoch in count(done):
        if not any(run.active for run in stepper.runs):
            return
        runs = stepper.begin_epoch()
        lr = settings.learning_rate(epoch)
        losses = []
        for batches in zip_longest(*(run.batches() for run in runs)):
            losses.append(stepper.backward(batches))
            optimizer.step(lr)
        # Losses are read once an epoch, because reading one makes the CPU wait for the GPU.
        for run, step_losses in zip(runs, torch.stack(losses, 1).tolist(), strict=True):
            run.finish_epoch(step_losses)
        if checkpoint:
            checkpoint.offer(stepper.runs, optimizer, epoch + 1)
