"""What every augmentation takes and returns."""

from typing import ClassVar, NamedTuple, Protocol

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

    def take(self, rows: Tensor) -> "Sample":
        coords = None if self.coords is None else self.coords[rows]
        return Sample(self.features.index_select(0, rows), self.target, coords)


class TrainingBags(Protocol):
    """The training part of one split, which is all that an augmentation sees."""

    @property
    def targets(self) -> Tensor: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


class Augmentation:
    """Built anew for each run, as `Augmentation(**options)`."""

    name: ClassVar[str]
    needs: ClassVar[frozenset[str]] = frozenset()
    """Of "coordinates" and "order"."""
    destroys: ClassVar[frozenset[str]] = frozenset()
    """Which of these its output no longer has."""

    def fit(self, bags: TrainingBags) -> None:
        """Called once, before training."""

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        raise NotImplementedError


class Unchanged(Augmentation):
    """No augmentation: the baseline."""

    name = "none"

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        return sample
