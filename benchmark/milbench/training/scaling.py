"""Standardisation of features, by the statistics of the training slides."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

RARE_SHARE = 0.01
"""A feature is rare if the median slide has less than this share of its mean variation."""
FAINT_SHARE = 0.05
"""It is faint if its spread is less than this share of a large feature's."""
FAINT_LIMIT = 4.0


class Sums(NamedTuple):
    """Of each slide. They spare a pass over the bags."""

    totals: Tensor
    """(slides, 2, D): of the features, and of their squares."""
    tiles: Sequence[int]

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each feature's mean and variance over all tiles."""
        mean, mean_square = self.totals.sum(0) / sum(self.tiles)
        variance = mean_square - mean.square()
        # What is left of a constant feature's variance is rounding, which must not be blown up.
        return mean, torch.where(variance > 1e-10 * mean_square, variance, 0.0)

    def guards(self) -> tuple[Tensor, Tensor]:
        """Each feature's least variance, and whether it is faint.

        The training slides say little of how large a rare feature gets, so it is not enlarged
        beyond a usual one. A faint feature is dead or just has small units, so it is enlarged, and
        its values are limited.
        """
        variance = self.moments()[1]
        means, squares = (self.totals / torch.tensor(self.tiles)[:, None, None]).unbind(1)
        usual = means.median(0).values
        variation = squares - 2 * usual * means + usual.square()
        rare = (variation.median(0).values < RARE_SHARE * variation.mean(0)) | (variance == 0)
        if rare.all():
            return rare * (variance.max() if variance.any() else 1.0), ~rare
        common = variance[~rare]
        faint = ~rare & (variance < FAINT_SHARE**2 * common.quantile(0.9))
        return rare * common.median(), faint


class Scaler(nn.Module):
    """Gives each feature mean 0 and variance 1 over the tiles of the training slides."""

    scale: Tensor
    shift: Tensor
    limit: Tensor | None

    def __init__(self, scale: Tensor, shift: Tensor, limit: Tensor | None = None) -> None:
        super().__init__()
        for name, values in {"scale": scale, "shift": shift, "limit": limit}.items():
            self.register_buffer(name, values)

    @classmethod
    def fit(cls, sums: Sums) -> Self:
        (mean, variance), (least, faint) = sums.moments(), sums.guards()
        scale = variance.maximum(least).rsqrt()
        limit = torch.where(faint, FAINT_LIMIT, torch.inf) if faint.any() else None
        return cls(scale.float(), (-mean * scale).float(), limit)

    def forward(self, features: Tensor) -> Tensor:
        scaled = torch.addcmul(self.shift, features, self.scale)
        return scaled if self.limit is None else scaled.clamp_(-self.limit, self.limit)
