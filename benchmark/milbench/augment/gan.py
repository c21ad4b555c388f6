"""A GAN that makes whole maps of features, fitted on one split's training part."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from milbench.augment.base import Sample, TrainingBags
from milbench.augment.draws import Draws
from milbench.augment.gan_networks import NOISE, Discriminator, Generator
from milbench.errors import Refusal
from milbench.grid import cells_of, lay_out
from milbench.options import Option
from milbench.storage import atomic

VERSION = 1  # raise it when the same bags and settings would fit another GAN
SECONDS_BETWEEN_CHECKPOINTS = 30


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


class MapMaker(nn.Module):
    """The generators, with the statistics that turn their output back into features."""

    mean: Tensor
    std: Tensor
    floor: Tensor

    def __init__(self, settings: Gan, features: int, classes: int) -> None:
        super().__init__()
        self.settings = settings
        self.conditions = classes if settings.kind == "conditional" else 0
        shape = features, self.conditions, settings.size, settings.width
        self.generators = nn.ModuleList(
            Generator(*shape) for _ in range(1 if self.conditions else classes)
        )
        for name in ("mean", "std", "floor"):
            self.register_buffer(name, torch.zeros(features, 1, 1))

    @torch.no_grad()
    def maps(self, label: int, count: int, draws: Draws) -> Tensor:
        """(count, features, size, size)"""
        labels = torch.full((count,), label, device=self.mean.device)
        scaled = self.generators[0 if self.conditions else label](
            draws.normal(count, NOISE), labels
        )
        return torch.addcmul(self.mean, scaled, self.std).maximum(self.floor)

    def like(self, sample: Sample, draws: Draws) -> Sample:
        """A generated bag of the sample's class, with a tile in every cell."""
        label = int(sample.target.argmax())
        tiles = self.maps(label, 1, draws)[0].flatten(1).T.contiguous()
        side = torch.arange(self.settings.size, device=tiles.device)
        target = functional.one_hot(sample.target.argmax(), len(sample.target)).float()
        return Sample(tiles, target, torch.cartesian_prod(side, side).flip(1))


def square_maps(bags: TrainingBags, size: int) -> Tensor:
    """(slides, features, size, size), by area. A cell without a tile takes its slide's mean."""
    maps = []
    for sample in (bags[index] for index in range(len(bags))):
        assert sample.coords is not None
        image = lay_out(sample.features, cells_of(sample.coords)[0], sample.features.mean(0))
        maps.append(functional.adaptive_avg_pool2d(image.permute(2, 0, 1), size))
    return torch.stack(maps)


def fit_gan(
    settings: Gan, real: Tensor, targets: Tensor, seed: int, checkpoint: Path | None = None
) -> tuple[MapMaker, list[list[float]]]:
    """With least-squares losses. Also returns the discriminator's and the generator's, by epoch.

    It goes on from `checkpoint`, which it writes now and then, as if it had never stopped.
    """
    torch.manual_seed(seed)
    features, labels = real.shape[1], targets.argmax(1)
    maker = MapMaker(settings, features, targets.shape[1]).to(real.device)
    shape = features, maker.conditions, settings.size, settings.width
    critics = nn.ModuleList(Discriminator(*shape) for _ in maker.generators).to(real.device)
    std, mean = torch.std_mean(real, (0, 2, 3), correction=0, keepdim=True)
    maker.mean[:], maker.std[:], maker.floor[:] = (
        mean[0],
        std[0],
        -math.inf if real.min() < 0 else 0,
    )
    scaled = (real - mean) / std.clamp_min(1e-6)
    optimizers = [
        torch.optim.Adam(side.parameters(), settings.lr, (0.5, 0.999), fused=True)
        for side in (critics, maker)
    ]
    state: list[Any] = [maker, critics, *optimizers]
    losses: list[list[float]] = []
    if checkpoint and checkpoint.exists():
        *stored, losses = torch.load(checkpoint, map_location="cpu", weights_only=True)
        for part, values in zip(state, stored, strict=True):
            part.load_state_dict(values)

    saved = time.monotonic()
    for epoch in range(len(losses), settings.epochs):
        draws, steps = Draws(np.random.SeedSequence([seed, epoch]), real.device.type), []
        for index, (generator, critic) in enumerate(zip(maker.generators, critics, strict=True)):
            own = torch.where((labels == index) | (maker.conditions > 0))[0]
            for rows in own[draws.subset(len(own), len(own))].tensor_split(
                -(-len(own) // settings.batch_size)
            ):
                fake = generator(draws.normal(len(rows), NOISE), labels[rows])
                steps.append(_step(critic, scaled[rows], fake, labels[rows], optimizers))
        losses.append(torch.stack(steps).mean(0).tolist())
        if not math.isfinite(sum(losses[-1])):
            raise Refusal(f"the GAN's loss is not finite in epoch {epoch + 1}. Try a lower lr.")
        if checkpoint and time.monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS:
            with atomic(checkpoint) as temporary:
                torch.save([*(part.state_dict() for part in state), losses], temporary)
            saved = time.monotonic()
    return maker, losses


def _step(
    critic: nn.Module,
    real: Tensor,
    fake: Tensor,
    labels: Tensor,
    optimizers: Sequence[torch.optim.Optimizer],
) -> Tensor:
    def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
        return loss.detach()

    on_real, on_fake = critic(torch.cat([real, fake.detach()]), labels.repeat(2)).chunk(2)
    judging = descend(optimizers[0], ((on_real - 1).square() + on_fake.square()).mean() / 2)
    fooling = descend(optimizers[1], (critic(fake, labels) - 1).square().mean())
    return torch.stack([judging, fooling])
