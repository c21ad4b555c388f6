"""MixUp on tile features, between slides and within one (Gadermayr et al., MixUp-MIL)."""

from typing import Annotated, Literal

import numpy as np

from milbench.augment.base import Augmentation, Sample, TrainingBags
from milbench.augment.draws import Draws
from milbench.options import Option

Beta = Annotated[float, Option("probability that a bag is replaced by its mix", ge=0, le=1)]


class InterMixUp(Augmentation):
    """Mixes a bag, tile by tile, with another training bag, under one weight α ~ U(0, 1).

    Tiles are paired at random, and the larger bag is subsampled to the size of the smaller.
    """

    name = "inter_mixup"
    destroys = frozenset({"coordinates", "order"})

    def __init__(
        self,
        *,
        pairs: Annotated[
            Literal["same_class", "any"], Option("same_class is V1; any is V2, and mixes labels")
        ] = "same_class",
        beta: Beta = 1.0,
    ) -> None:
        self.pairs = pairs
        self.beta = beta

    def fit(self, bags: TrainingBags) -> None:
        self.bags = bags
        classes = bags.targets.argmax(1).cpu().numpy()
        self.of_class = {int(c): np.flatnonzero(classes == c) for c in np.unique(classes)}

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        if draws.rng.random() >= self.beta:
            return sample
        if self.pairs == "any":
            partner = self.bags[int(draws.rng.integers(len(self.bags)))]
        else:
            candidates = self.of_class[int(sample.target.argmax())]
            partner = self.bags[int(candidates[draws.rng.integers(len(candidates))])]
        # Shuffling one side pairs the tiles at random, and saves a copy of the other.
        small, large = sorted((sample, partner), key=lambda bag: len(bag.features))
        rows = draws.subset(len(large.features), len(small.features))
        alpha = draws.rng.random()
        features = large.features.index_select(0, rows).lerp_(small.features, alpha)
        return Sample(features, large.target.lerp(small.target, alpha))


class IntraMixUp(Augmentation):
    """Replaces each tile by α x_i + (1 − α) x_j, for two tiles drawn from the same bag."""

    name = "intra_mixup"
    destroys = frozenset({"coordinates", "order"})

    def __init__(
        self,
        *,
        kind: Annotated[
            Literal["linear", "multilinear"], Option("one α per tile, or per tile and feature")
        ] = "linear",
        beta: Beta = 1.0,
    ) -> None:
        self.kind = kind
        self.beta = beta

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        if draws.rng.random() >= self.beta:
            return sample
        tiles, width = sample.features.shape
        first, second = (
            sample.features.index_select(0, draws.indices(tiles, tiles)) for _ in range(2)
        )
        alpha = draws.uniform(tiles, width if self.kind == "multilinear" else 1)
        return Sample(first.lerp_(second, alpha), sample.target)
