from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np

from milbench.augment.base import Change, Sample, TrainingBags, Unchanged
from milbench.augment.draws import Draws
from milbench.augment.gan import Gan
from milbench.augment.generated import WithGan
from milbench.augment.grid_transforms import TRANSFORMS
from milbench.options import Option

GENERATED = 9


class Balancing(WithGan):
    """Shows several versions of each slide in an epoch, and fewer for larger classes.

    A slide's versions are itself, 9 transforms, 9 generated maps, and its unnormalised map. With V
    of them, a slide of class c gets max(1, V·n_min/n_c), rounded at random, always with itself.
    """

    name = "balancing"

    def __init__(
        self,
        *,
        transforms: Annotated[bool, Option("the nine grid transforms")] = True,
        gan: Annotated[Gan | None, Option("nine generated maps; {} for the default GAN")] = None,
        unnormalised: Annotated[bool, Option("the map without stain normalisation")] = False,
        versions: Annotated[
            int | None,
            Option("V; by default all there are, and with more they repeat", ge=1, le=1000),
        ] = None,
    ) -> None:
        self.moves_tiles, self.gan, self.uses_unnormalised = transforms, gan, unnormalised
        self.versions = (
            versions or 1 + len(TRANSFORMS) * transforms + GENERATED * bool(gan) + unnormalised
        )
        self.needs = frozenset({"coordinates", "grid"} if transforms or gan else ())

    def versions_per_slide(self, class_sizes: Sequence[int]) -> list[float]:
        return [max(1.0, self.versions * min(class_sizes) / size) for size in class_sizes]

    def epoch(self, bags: TrainingBags, draws: Draws) -> Iterator[tuple[int, Change]]:
        labels = bags.targets.argmax(1).tolist()
        wanted = self.versions_per_slide(np.bincount(labels).tolist())
        for index, label in enumerate(labels):

            def unnormalised(_: Sample, __: Draws, index: int = index) -> Sample:
                return bags.unnormalised(index)

            others: list[Change] = [*TRANSFORMS] if self.moves_tiles else []
            others += [self.maker.like] * GENERATED if self.maker else []
            others += [unnormalised] if self.uses_unnormalised else []
            order: list[Change] = [
                Unchanged(),
                *(others[i] for i in draws.rng.permutation(len(others)).tolist()),
            ]
            for number in range(int(wanted[label] + draws.rng.random())):
                yield index, order[number % len(order)]
