"""A GAN that makes whole maps of features: its settings, and what it has once it is fitted."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from milbench.augment.base import Sample, TrainingBags
from milbench.augment.draws import Draws
from milbench.augment.gan_networks import NOISE, Generator
from milbench.grid import cells_of, lay_out
from milbench.options import Option

VERSION = 1  # raise it when the same bags and settings would fit another GAN
GRAIN_DIRECTIONS = 128


@dataclass(frozen=True, kw_only=True)
class Gan:
    """The `gan` option of an augmentation. All runs of a split share what it fits."""

    kind: Annotated[
        Literal["conditional", "per_class"], Option("one GAN that is told the class, or one each")
    ] = "conditional"
    size: Annotated[Literal[8, 16, 32, 64], Option("the side to which maps are resampled")] = 32
    width: Annotated[Literal[32, 64, 128, 256, 512], Option("channels of the generator")] = 256
    epochs: Annotated[int, Option("passes over the training maps", ge=1, le=1_000_000)] = 1000
    lr: Annotated[float, Option("Adam's, for both networks", gt=0)] = 2e-4
    batch_size: Annotated[int, Option("maps per step", ge=1)] = 64
    anchoring: Annotated[
        float,
        Option("weight of rebuilding each real map from its own noise, against collapse", ge=0),
    ] = 100.0
    grain: Annotated[bool, Option("add the differences between neighbouring cells as noise")] = True


class MapMaker(nn.Module):
    """The generators, with the statistics that turn their output into features.

    They make a map's deviation from its class's mean, in standard deviations.
    """

    means: Tensor
    std: Tensor
    floor: Tensor
    grain: Tensor

    def __init__(self, settings: Gan, features: int, classes: int) -> None:
        super().__init__()
        self.settings = settings
        self.conditions = classes if settings.kind == "conditional" else 0
        self.shape = features, self.conditions, settings.size, settings.width
        self.generators = nn.ModuleList(
            Generator(*self.shape) for _ in range(1 if self.conditions else classes)
        )
        self.register_buffer("means", torch.zeros(classes, features, 1, 1))
        self.register_buffer("std", torch.ones(features, 1, 1))
        self.register_buffer("floor", torch.zeros(()))
        self.register_buffer("grain", torch.zeros(min(features, GRAIN_DIRECTIONS), features))

    def take_statistics(self, real: Tensor, targets: Tensor) -> Tensor:
        """Returns the real maps on the generators' scale."""
        self.means[..., 0, 0] = targets.T @ real.mean((2, 3)) / targets.sum(0)[:, None]
        self.std[:, 0, 0] = real.std((0, 2, 3)).clamp_min(1e-6)
        self.floor.fill_(-math.inf if real.min() < 0 else 0)
        scaled = (real - self.means[targets.argmax(1)]) / self.std
        if self.settings.grain:
            # Each cell is another tile, with detail that 128 numbers for a whole map cannot hold.
            steps = (one.diff(dim=2).flatten(1) for one in scaled)
            covariance = sum(
                (step @ step.T / step.shape[1] for step in steps), self.floor.new_zeros(())
            )
            variances, directions = torch.linalg.eigh(covariance / (2 * len(scaled)))
            self.grain[:] = (directions * variances.clamp_min(0).sqrt()).T[-len(self.grain) :]
        return scaled

    def scaled_maps(self, generator: int, labels: Tensor, draws: Draws) -> Tensor:
        smooth = self.generators[generator](draws.normal(len(labels), NOISE), labels)
        grain = draws.normal(len(labels), *smooth.shape[2:], len(self.grain)) @ self.grain
        return smooth + grain.permute(0, 3, 1, 2)

    @torch.no_grad()
    def maps(self, label: int, count: int, draws: Draws) -> Tensor:
        """(count, features, size, size)"""
        labels = torch.full((count,), label, device=self.std.device)
        scaled = self.scaled_maps(0 if self.conditions else label, labels, draws)
        return torch.addcmul(self.means[label], scaled, self.std).maximum(self.floor)

    def like(self, sample: Sample, draws: Draws) -> Sample:
        """A generated bag of the sample's class, with a tile in every cell."""
        tiles = self.maps(int(sample.target.argmax()), 1, draws)[0].flatten(1).T.contiguous()
        side = torch.arange(self.settings.size, device=tiles.device)
        return Sample(tiles, sample.target, torch.cartesian_prod(side, side).flip(1))


def square_maps(bags: TrainingBags, size: int) -> Tensor:
    """(slides, features, size, size), by area. A cell without a tile takes its slide's mean."""
    maps = []
    for sample in (bags[index] for index in range(len(bags))):
        assert sample.coords is not None
        image = lay_out(sample.features, cells_of(sample.coords)[0], sample.features.mean(0))
        maps.append(functional.adaptive_avg_pool2d(image.permute(2, 0, 1), size))
    return torch.stack(maps)
