"""Tiles as the cells of a map, cropped to the tissue."""

import numpy as np
from torch import Tensor

MAX_CELLS = 4_000_000


def cells_of(coords: Tensor) -> tuple[Tensor, int]:
    """Each tile's (column, row), counted from 0, and the grid's step in pixels."""
    shifted = coords - coords.amin(0)
    step = int(np.gcd.reduce(shifted.cpu().numpy(), axis=None)) or 1
    return shifted // step, step


def lay_out(features: Tensor, cells: Tensor, empty: Tensor, least: int = 1) -> Tensor:
    """An (H, W, D) map, at least that large, with the vector `empty` where there is no tile."""
    width, height = (cells.amax(0) + 1).clamp_min(least).tolist()
    return empty.repeat(height, width, 1).index_put((cells[:, 1], cells[:, 0]), features)


def is_on_grid(coords: Tensor) -> bool:
    """Whether tiles have a cell each, and enough of them touch for the step to be a tile's side.

    Any positions share a step of one pixel, or of a few, but then hardly any two are neighbours.
    """
    cells = cells_of(coords)[0].numpy()
    width, height = cells.max(0) + 2
    places = cells[:, 1] * width + cells[:, 0]
    if int(width) * int(height) > MAX_CELLS or len(np.unique(places)) < len(places):
        return False
    touching = np.isin(places[:, None] + [-width, -1, 1, width], places).any(1)
    return bool(len(places) < 8 or touching.mean() >= 0.25)
