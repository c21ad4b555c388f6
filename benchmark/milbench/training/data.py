"""The bags of one part of a split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from milbench.augment import Draws, Sample
from milbench.training.read_ahead import ReadAhead
from milbench.training.scaling import Sums


class Slide(NamedTuple):
    """One slide's features, usually mapped from disk and shared between runs."""

    name: str
    features: Tensor
    coords: Tensor | None = None
    sums: Tensor | None = None
    """(2, D) sums of the features and of their squares. They save a pass over the bag."""
    tumour: Tensor | None = None
    """(N,), each tile's share of drawn tumour. Known for training and validation slides only."""
    rows: Tensor | None = None
    """The tiles that make up its bag, if not all do."""

    @property
    def tiles(self) -> int:
        return len(self.features if self.rows is None else self.rows)

    def keeping(self, rows: Tensor) -> "Slide":
        """With only these tiles of its bag. Nothing is copied until the bag is used."""
        return self._replace(rows=rows.cpu() if self.rows is None else self.rows[rows.cpu()])

    def bag(self) -> tuple[Tensor, Tensor | None]:
        """Features and coordinates."""
        if self.rows is None:
            return self.features, self.coords
        return self.features[self.rows], None if self.coords is None else self.coords[self.rows]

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
    others: Sequence[Slide] = ()
    """Slides of no class, from another dataset, if the model is to learn Other from them."""
    positive: int = 1
    """Of two classes, the one that is looked for."""
    patients: Sequence[int] = ()
    """Each slide's. Without them, each slide is a patient."""

    def subset(self, chosen: np.ndarray) -> "Part":
        """Where `chosen` is true. Slides of no class are shared out alike."""
        return replace(
            self,
            slides=list(compress(self.slides, chosen)),
            unnormalised=list(compress(self.unnormalised, chosen)),
            targets=self.targets[torch.from_numpy(chosen)],
            others=list(compress(self.others, np.resize(chosen, len(self.others)))) or self.others,
            patients=list(compress(self.patients, chosen)),
        )


class CappedBags:
    """A training part as samples, each cut to at most `max_tiles` tiles drawn anew."""

    def __init__(self, part: Part, max_tiles: int | None, draws: Draws) -> None:
        self.targets = part.targets.to(draws.device)
        self._targets = self.targets.unbind()
        self._part, self._max_tiles = part, max_tiles
        self._draws = draws
        self._as_stored: dict[int, Sample] = {}
        self._ahead: ReadAhead | None = None
        self.keeps_half = False
        """Whether 16-bit features are left in 16 bits."""

    def expect(self, order: Sequence[int]) -> None:
        """These will be asked for next. Those that are not on the GPU set out for it now."""
        if self.targets.is_cuda:
            slides, most = self._part.slides, self._max_tiles or math.inf
            whole = [i for i in order if slides[i].rows is None and slides[i].tiles <= most]
            waiting = [(i, slides[i].features) for i in whole if slides[i].features.is_cpu]
            self._ahead = ReadAhead(waiting) if waiting else None

    def spread(self) -> Tensor:
        return sums_of(self._part.slides).moments()[1].sqrt().float().to(self.targets.device)

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int) -> Sample:
        if index in self._as_stored:
            return self._as_stored[index]
        slide = stored = self._part.slides[index]
        if self._ahead and (arrived := self._ahead.take(index)) is not None:
            slide = slide._replace(features=arrived)
        sample = self._prepared(slide, index, source=index)
        if sample.features is stored.features:  # so keeping it holds no copy, and it never changes
            self._as_stored[index] = sample
        return sample

    def unnormalised(self, index: int) -> Sample:
        return self._prepared((self._part.unnormalised or self._part.slides)[index], index)

    def _prepared(self, slide: Slide, index: int, source: int | None = None) -> Sample:
        features, coords = slide.bag()
        sample, tiles = Sample(features, self._targets[index], coords, source), features.shape[0]
        if self._max_tiles is not None and tiles > self._max_tiles:
            sample = sample.thinned(self._max_tiles, self._draws)
        return on_device(sample, self.targets.device, self.keeps_half)


def on_device(sample: Sample, device: torch.device, keep_half: bool = False) -> Sample:
    """The sample where the model is, and in float32 whatever precision it is stored in."""
    features = sample.features.to(device)
    coords = None if sample.coords is None else sample.coords.to(device)
    return sample._replace(features=features if keep_half else features.float(), coords=coords)


def sums_of(slides: Sequence[Slide]) -> Sums:
    return Sums(torch.stack(list(map(_sums, slides))), [len(each.features) for each in slides])


def _sums(slide: Slide) -> Tensor:
    if slide.sums is not None:
        return slide.sums
    features = slide.features.double()
    return torch.stack([features.sum(0), features.square().sum(0)]).cpu()
