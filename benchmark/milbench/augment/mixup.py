"""MixUp on tile features, between slides and within one (Gadermayr et al., MixUp-MIL).

Each mixed tile stays in the place, in the bag's order, of the first tile that went into it.
"""

from typing import Annotated, Literal

from torch import Tensor
from torch.nn import functional

from milbench.augment.base import Augmentation, Sample, WithPartners
from milbench.augment.draws import Draws
from milbench.augment.neighbours import MOST_CANDIDATES, PerBag, nearest, neighbours_within
from milbench.errors import Refusal
from milbench.options import Option

NEIGHBOURS = 8
Beta = Annotated[float, Option("probability that a bag is replaced by its mix", ge=0, le=1)]
Pairing = Annotated[
    Literal["random", "spatial", "similar"], Option("any tile, or one near in place or in features")
]
Neighbours = Annotated[int, Option("how many of the nearest tiles to choose from", ge=1, le=1024)]
Dominant = Annotated[bool, Option("the first tile always gets the larger weight")]


class MixUp(Augmentation):
    destroys = frozenset({"coordinates"})

    def __init__(self, beta: float, pairing: str, neighbours: int, dominant: bool) -> None:
        if pairing == "random" and neighbours != NEIGHBOURS:
            raise Refusal("`neighbours` has no effect on random pairing. Set `pairing`.")
        self.beta, self.dominant = beta, dominant
        self.pairing, self.neighbours = pairing, neighbours
        self.takes_half = pairing == "random"
        self.needs = frozenset({"coordinates"} if pairing == "spatial" else ())

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        return self._mix(sample, draws) if draws.rng.random() < self.beta else sample

    def _mix(self, sample: Sample, draws: Draws) -> Sample:
        raise NotImplementedError

    def _points(self, sample: Sample) -> Tensor:
        """Tiles as points between which the distance is the one that guides the pairing."""
        if self.pairing == "similar":
            return functional.normalize(sample.features)
        assert sample.coords is not None
        places = (sample.coords - sample.coords.amin(0)).double()
        return places / places.max().clamp_min(1)  # two slides meet corner to corner, at one size


class InterMixUp(MixUp, WithPartners):
    """Mixes a bag, tile by tile, with another training bag, under one weight α ~ U(0, 1).

    With random pairing, the larger bag is subsampled to the size of the smaller.
    """

    name = "inter_mixup"

    def __init__(
        self,
        *,
        pairs: Annotated[
            Literal["same_class", "any"], Option("same_class is V1; any is V2, and mixes labels")
        ] = "same_class",
        beta: Beta = 1.0,
        pairing: Pairing = "random",
        neighbours: Neighbours = NEIGHBOURS,
        dominant: Dominant = False,
    ) -> None:
        super().__init__(beta, pairing, neighbours, dominant)
        self.pairs = pairs

    def _mix(self, sample: Sample, draws: Draws) -> Sample:
        partner = self.partner(draws, like=sample if self.pairs == "same_class" else None)
        own_share = draws.rng.uniform(0.5 if self.dominant else 0, 1)
        target = partner.target.lerp(sample.target, own_share)
        if self.pairing != "random":
            if len(partner.features) > MOST_CANDIDATES:
                partner = partner.thinned(MOST_CANDIDATES, draws)
            near = nearest(self._points(sample), self.neighbours, self._points(partner))
            rows = _one_of_each_row(near, draws)
        else:
            # Shuffling the larger side pairs the tiles at random, and saves a copy of the other.
            if len(sample.features) > len(partner.features):
                sample, partner, own_share = partner, sample, 1 - own_share
            rows = draws.subset(len(partner.features), len(sample.features))
        mixed = partner.features.index_select(0, rows).to(sample.features.dtype)
        return Sample(mixed.lerp_(sample.features, own_share), target)


class IntraMixUp(MixUp):
    """Replaces each tile by α x_i + (1 − α) x_j, for two tiles of the same bag.

    With random pairing both are drawn; otherwise every tile is x_i once.
    """

    name = "intra_mixup"

    def __init__(
        self,
        *,
        kind: Annotated[
            Literal["linear", "multilinear"], Option("one α per tile, or per tile and feature")
        ] = "linear",
        beta: Beta = 1.0,
        pairing: Pairing = "random",
        neighbours: Neighbours = NEIGHBOURS,
        dominant: Dominant = False,
    ) -> None:
        super().__init__(beta, pairing, neighbours, dominant)
        self.kind = kind
        self._near = PerBag[Tensor]()

    def _mix(self, sample: Sample, draws: Draws) -> Sample:
        tiles, width = sample.features.shape
        if self.pairing == "random":
            first = sample.features.index_select(0, draws.indices(tiles, tiles, ordered=True))
            rows = draws.indices(tiles, tiles)
        else:
            near = self._near.get(
                sample, lambda: neighbours_within(self._points(sample), self.neighbours).int()
            )
            first, rows = sample.features, _one_of_each_row(near, draws)
        alpha = draws.uniform(tiles, width if self.kind == "multilinear" else 1).to(first.dtype)
        if self.dominant:
            alpha.mul_(0.5).add_(0.5)
        return Sample(sample.features.index_select(0, rows).lerp_(first, alpha), sample.target)


def _one_of_each_row(choices: Tensor, draws: Draws) -> Tensor:
    places = draws.indices(choices.shape[1], len(choices))
    return choices.gather(1, places[:, None])[:, 0]
