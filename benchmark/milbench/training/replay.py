"""A third way to take a step: one run on long bags, in bfloat16, as a CUDA graph.

Such a step is a hundred short kernels, and launching them one by one takes several times as long
as they run. A graph has one shape, so each bag is padded to the next of a few lengths.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from milbench.models import Bag
from milbench.training.batches import Example
from milbench.training.graphs import Recorder
from milbench.training.run import Run
from milbench.training.steps import Eager

SHORTEST = 512
LENGTHS_PER_DOUBLING = 4


def padded_length(tiles: int) -> int:
    step = max(SHORTEST, 2 ** (tiles.bit_length() - 1) // LENGTHS_PER_DOUBLING)
    return -(-tiles // step) * step


class Replay(Eager):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        run.precision = "bfloat16"
        self._target = torch.zeros_like(run.bags.targets[:1])
        self._tiles = torch.zeros((), dtype=torch.int64, device=run.device)
        self._make_room(max(run.settings.tiles_per_step(each.tiles) for each in run.train.slides))

    def backward(self, batches: Sequence[list[Example] | None]) -> Tensor:
        (batch,) = batches
        assert batch is not None
        (example,) = batch
        tiles = len(example.features)
        if tiles < self.run.model.fewest_padded_tiles:
            scaled = self.run.scaler(example.features.float())
            return super().backward([[example._replace(features=scaled)]])
        if tiles > len(self._features):  # an augmentation has made it longer
            self._make_room(2 * tiles)
        # What earlier bags left beyond this one is padding, which may hold any finite values.
        if isinstance(scaler := self.run.scaler, torch.nn.Identity):
            self._features[:tiles] = example.features
        else:
            scaler(example.features, out=self._features[:tiles])
        if example.noise is not None:
            self._noise[:tiles] = example.noise
        self._target.copy_(example.target)
        self._tiles.fill_(tiles)
        if (length := padded_length(tiles)) not in self._graphs:
            self._graphs[length] = self._recorder.record(partial(self._step, length))
        graph, (loss, *gradients) = self._graphs[length]
        graph.replay()
        for weight, gradient in zip(self.parameters, gradients, strict=True):
            weight.grad = gradient
        return loss.clone()

    def _make_room(self, tiles: int) -> None:
        run, length = self.run, padded_length(tiles)
        width = run.train.slides[0].features.shape[1]
        self._features = torch.zeros(length, width, dtype=torch.bfloat16, device=run.device)
        self._noise = torch.zeros(length, run.model.noise_per_tile, device=run.device)
        self._rows = torch.arange(length, device=run.device)
        self._recorder = Recorder()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def _step(self, length: int) -> list[Tensor]:
        model, weights = self.run.model, self.run.class_weights
        noise = self._noise[None, :length] if model.noise_per_tile else None
        mask = self._rows[None, :length] < self._tiles
        with torch.autocast(self.run.device.type, torch.bfloat16, cache_enabled=False):
            output = model(Bag(self._features[None, :length], mask, noise=noise))
        loss = model.loss(output._replace(logits=output.logits.float()), self._target)
        if weights is not None:
            loss = loss * (self._target @ weights)
        gradients = torch.autograd.grad(loss, list(self.parameters))
        return [loss.detach(), *(gradient.contiguous() for gradient in gradients)]
