"""Augmentations that keep some of a bag's tiles, in their order."""

from typing import Annotated

from milbench.augment.base import Augmentation, Sample
from milbench.augment.draws import Draws
from milbench.options import Option


class RandomSampling(Augmentation):
    """Keeps a fixed share of the tiles, and at least one."""

    name = "random_sampling"

    def __init__(
        self, *, keep: Annotated[float, Option("the share kept", gt=0, le=1)] = 0.5
    ) -> None:
        self.keep = keep

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        return sample.thinned(max(1, round(self._share(draws) * len(sample.features))), draws)

    def _share(self, draws: Draws) -> float:
        return self.keep


class SelectiveSampling(RandomSampling):
    """Keeps a share of the tiles that is drawn for each bag, from `keep` to 1."""

    name = "selective_sampling"

    def _share(self, draws: Draws) -> float:
        return draws.rng.uniform(self.keep, 1)
