"""Turns, flips and shifts of the map of features. They move tiles and leave their vectors alone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from milbench.augment.base import Augmentation, Change, Sample
from milbench.augment.draws import Draws
from milbench.grid import cells_of

SHIFT = 3

Move = Callable[[Tensor, Tensor, int, int], tuple[Tensor, Tensor]]
"""New columns and rows, from the old ones and the last column and row."""
MOVES: dict[str, Move] = {
    "turn 90": lambda x, y, right, bottom: (y, right - x),
    "turn 180": lambda x, y, right, bottom: (right - x, bottom - y),
    "turn 270": lambda x, y, right, bottom: (bottom - y, x),
    "flip across": lambda x, y, right, bottom: (right - x, y),
    "flip down": lambda x, y, right, bottom: (x, bottom - y),
    "shift right": lambda x, y, right, bottom: (x + min(SHIFT, right), y),
    "shift left": lambda x, y, right, bottom: (x - min(SHIFT, right), y),
    "shift up": lambda x, y, right, bottom: (x, y - min(SHIFT, bottom)),
    "shift down": lambda x, y, right, bottom: (x, y + min(SHIFT, bottom)),
}


def transform(name: str, sample: Sample, _: Draws | None = None) -> Sample:
    """Tiles that a shift pushes off the map are lost. The rest come in the new row order."""
    assert sample.coords is not None
    cells, step = cells_of(sample.coords)
    right, bottom = cells.amax(0).tolist()
    x, y = MOVES[name](cells[:, 0], cells[:, 1], right, bottom)
    rows = (y * (right + bottom + 2 * SHIFT) + x).argsort()
    if name.startswith("shift"):
        rows = rows[((x >= 0) & (x <= right) & (y >= 0) & (y <= bottom))[rows]]
    return Sample(sample.features[rows], sample.target, torch.stack([x, y], 1)[rows] * step)


TRANSFORMS: list[Change] = [partial(transform, name) for name in MOVES]


class GridTransforms(Augmentation):
    """The map as it is, or under one of three turns, two flips and four shifts of three cells."""

    name = "grid_transforms"
    needs = frozenset({"coordinates", "grid"})
    moves_tiles = True

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        choice = int(draws.rng.integers(len(TRANSFORMS) + 1))
        return TRANSFORMS[choice - 1](sample, draws) if choice else sample
