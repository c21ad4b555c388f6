"""Finds bags that hold the same tiles, in any order and at any precision.

Sums that are stored with each bag narrow the search, so that few features are read.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from milbench.features import store

SKETCH_WIDTH = 16
NEIGHBOURS = 8
SKETCHES_SAMPLED = 256
TILES_SAMPLED = 32
ROWS_AT_ONCE = 4096


def sketch(path: Path) -> list[float]:
    """The mean tile in a few dimensions, which roughly keep the distances between bags."""
    mean = store.mean_tile(path)
    return (mean @ _directions(len(mean))).tolist()


@cache
def _directions(width: int) -> np.ndarray:
    # The legacy generator's stream is frozen, and sketches are kept between commands.
    return np.random.RandomState(0).normal(size=(width, SKETCH_WIDTH)) / np.sqrt(SKETCH_WIDTH)


class Neighbourhood:
    """Which bags lie close together, by their sketches."""

    def __init__(self, sketches: np.ndarray) -> None:
        self._sketches, self._tree = sketches, KDTree(sketches)
        self._ranks = range(1, min(NEIGHBOURS + 1, len(sketches)) + 1)
        sample = sketches[:: max(1, len(sketches) // SKETCHES_SAMPLED)]
        self.usual_distance = float(np.median(self._tree.query(sample, self._ranks[-1:])[0]))

    def close_pairs(self) -> set[tuple[int, int]]:
        reach = self.usual_distance / 2 + 1e-12
        _, found = self._tree.query(self._sketches, self._ranks, distance_upper_bound=reach)
        rows, columns = np.nonzero(found < len(self._sketches))
        pairs = zip(rows.tolist(), found[rows, columns].tolist(), strict=True)
        return {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}

    def next_nearest(self, bag: int, besides: int) -> int:
        _, found = self._tree.query(self._sketches[bag], 3)
        return next(int(other) for other in found if other not in (bag, besides))


def tile_distances(first: Path, second: Path) -> tuple[float, float | None]:
    """How far a tile of the first bag lies from the nearest in the second, and from the nearest
    different one in its own, if there is one. Both are medians."""
    own, other = (store.map_features(path)[0] for path in (first, second))
    sample = own[torch.linspace(0, len(own) - 1, min(len(own), TILES_SAMPLED)).long()].float()
    within = _distances(sample, own)
    spacing = within.masked_fill(within == 0, torch.inf).amin(1).median()
    across = _distances(sample, other).amin(1).quantile(0.5, interpolation="higher")
    return float(across), float(spacing) if spacing.isfinite() else None


def _distances(sample: Tensor, bag: Tensor) -> Tensor:
    # By matrix products, equal tiles would not come out at zero.
    exact = "donot_use_mm_for_euclid_dist"
    parts = bag.split(ROWS_AT_ONCE)
    return torch.cat([torch.cdist(sample, part.float(), compute_mode=exact) for part in parts], 1)
