"""What every augmentation takes and returns."""

from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from milbench.augment.draws import Draws


class Sample(NamedTuple):
    """One training bag. Its tensors may be shared with other runs: never write to them."""

    features: Tensor
    """(N, D), not yet standardised"""
    target: Tensor
    """(C,), a soft label"""
    coords: Tensor | None = None
    """(N, 2)"""
    source: int | None = None
    """Which stored training bag this is, for as long as nothing has changed it."""

    def thinned(self, count: int, draws: Draws) -> "Sample":
        """That many of its tiles, in their order."""
        rows = draws.subset(len(self.features), count).sort().values.to(self.features.device)
        coords = None if self.coords is None else self.coords[rows]
        return Sample(self.features.index_select(0, rows), self.target, coords)


Change = Callable[[Sample, Draws], Sample]


class TrainingBags(Protocol):
    """The training part of one split, which is all that an augmentation sees."""

    @property
    def targets(self) -> Tensor: ...

    def spread(self) -> Tensor:
        """Each feature's standard deviation over all tiles."""

    def unnormalised(self, index: int) -> Sample:
        """The same slide without stain normalisation, for those that set `uses_unnormalised`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


class Augmentation:
    """Built anew for each run, as `Augmentation(**options)`."""

    name: ClassVar[str]
    needs: frozenset[str] = frozenset()
    """Of "coordinates", "grid" (coordinates that lie on one) and "order"."""
    destroys: frozenset[str] = frozenset()
    """Which of these its output no longer has."""
    moves_tiles = False
    """Whether it, or a part of it, only moves tiles, which a model has to read position to see."""
    uses_unnormalised = False
    takes_half = False
    """Whether it works on float16 features as they are, which is faster on a GPU."""

    def fit(self, bags: TrainingBags) -> None:
        """Called once, before training."""

    def epoch(self, bags: TrainingBags, draws: Draws) -> Iterable[tuple[int, Change]]:
        """The bags of one epoch, each with what to do to it. The loop shuffles them."""
        return ((index, self) for index in range(len(bags)))

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        raise NotImplementedError


class WithPartners(Augmentation):
    """An augmentation that draws on other training bags."""

    def fit(self, bags: TrainingBags) -> None:
        self._bags = bags
        classes = bags.targets.argmax(1).cpu().numpy()
        self._of_class = {int(c): np.flatnonzero(classes == c) for c in np.unique(classes)}

    def partner(self, draws: Draws, like: Sample | None = None) -> Sample:
        """Any training bag, or one of the same class as `like`."""
        if like is None:
            return self._bags[int(draws.rng.integers(len(self._bags)))]
        candidates = self._of_class[int(like.target.argmax())]
        return self._bags[int(candidates[draws.rng.integers(len(candidates))])]


class Unchanged(Augmentation):
    """No augmentation: the baseline."""

    name = "none"
    takes_half = True

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        return sample
