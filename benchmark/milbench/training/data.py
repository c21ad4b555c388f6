"""The bags of one part of a split, and their standardisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from milbench.augment import Draws, Sample


class Slide(NamedTuple):
    """One slide's features, usually mapped from disk and shared between runs."""

    name: str
    features: Tensor
    coords: Tensor | None = None
    sums: Tensor | None = None
    """(2, D) sums of the features and of their squares. They save a pass over the bag."""

    def to(self, device: str) -> "Slide":
        coords = None if self.coords is None else self.coords.to(device)
        return self._replace(features=self.features.to(device), coords=coords)


@dataclass(frozen=True)
class Part:
    """Labelled slides. `targets` is (slides, C)."""

    slides: Sequence[Slide]
    targets: Tensor
    unnormalised: Sequence[Slide] = ()
    """The same slides without stain normalisation, if an augmentation wants them."""


class CappedBags:
    """A training part as samples, each cut to at most `max_tiles` tiles drawn anew."""

    def __init__(self, part: Part, max_tiles: int | None, draws: Draws) -> None:
        self.targets = part.targets.to(draws.device)
        self._samples = [
            Sample(slide.features, self.targets[index], slide.coords, index)
            for index, slide in enumerate(part.slides)
        ]
        self._part, self._max_tiles = part, max_tiles
        self._draws = draws

    def spread(self) -> Tensor:
        return _moments(self._part.slides)[1].sqrt().float().to(self.targets.device)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        return self._prepared(self._samples[index])

    def unnormalised(self, index: int) -> Sample:
        slide = (self._part.unnormalised or self._part.slides)[index]
        return self._prepared(Sample(slide.features, self.targets[index], slide.coords))

    def _prepared(self, sample: Sample) -> Sample:
        tiles = sample.features.shape[0]
        if self._max_tiles is not None and tiles > self._max_tiles:
            sample = sample.thinned(self._max_tiles, self._draws)
        return on_device(sample, self.targets.device)


def on_device(sample: Sample, device: torch.device) -> Sample:
    """The sample in float32, whatever precision it is stored in, where the model is."""
    if sample.features.dtype is torch.float32 and sample.features.device == device:
        return sample
    coords = None if sample.coords is None else sample.coords.to(device)
    return sample._replace(features=sample.features.to(device).float(), coords=coords)


class Scaler(nn.Module):
    """Gives each feature mean 0 and variance 1 over the tiles of the training slides."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    @staticmethod
    def fit(slides: Sequence[Slide]) -> "Scaler":
        mean, variance = _moments(slides)
        scale = torch.where(variance > 0, variance.rsqrt(), 1.0)
        return Scaler(scale.float(), (-mean * scale).float())

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift, features, self.scale)


def _moments(slides: Sequence[Slide]) -> tuple[Tensor, Tensor]:
    tiles = sum(slide.features.shape[0] for slide in slides)
    mean, mean_square = torch.stack([_sums(slide) for slide in slides]).sum(0) / tiles
    variance = mean_square - mean.square()
    # What is left of a constant feature's variance is rounding, which must not be blown up.
    return mean, torch.where(variance > 1e-10 * mean_square, variance, 0.0)


def _sums(slide: Slide) -> Tensor:
    if slide.sums is not None:
        return slide.sums
    features = slide.features.double()
    return torch.stack([features.sum(0), features.square().sum(0)]).cpu()
