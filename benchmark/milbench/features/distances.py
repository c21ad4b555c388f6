"""Cosine distances between random pairs of tiles, within and between slides and classes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

PAIRS = 10_000


def tile_distances(
    bags: Sequence[Tensor], labels: np.ndarray, classes: Sequence[str], seed: int
) -> dict[str, np.ndarray]:
    """PAIRS distances for each group that has any pairs. Slides are drawn first, then tiles."""
    rng = np.random.default_rng(seed)
    sizes = np.array([len(bag) for bag in bags])

    def two_of(slides: np.ndarray) -> np.ndarray:
        first = rng.integers(len(slides), size=PAIRS)
        return slides[[first, (first + rng.integers(1, len(slides), PAIRS)) % len(slides)]]

    groups = {}
    if len(set(labels)) > 1:
        first, second = rng.integers(len(bags), size=(2, PAIRS))
        while (alike := labels[first] == labels[second]).any():
            second[alike] = rng.integers(len(bags), size=alike.sum())
        groups["different classes"] = np.stack([first, second])
    members = {
        f"two slides of {name}": np.flatnonzero(labels == c) for c, name in enumerate(classes)
    }
    for name, pool in ({"any two slides": np.arange(len(bags))} | members).items():
        if len(pool) > 1:
            groups[name] = two_of(pool)
    if (sizes > 1).any():
        groups["one slide"] = np.tile(rng.choice(np.flatnonzero(sizes > 1), PAIRS), (2, 1))

    found = {}
    for name, slides in groups.items():
        rows = rng.integers(sizes[slides])
        if name == "one slide":  # never a tile with itself
            rows[1] = (rows[0] + rng.integers(1, sizes[slides[0]])) % sizes[slides[0]]
        first_tiles, second_tiles = (_gather(bags, slides[side], rows[side]) for side in (0, 1))
        found[name] = (1 - torch.cosine_similarity(first_tiles, second_tiles)).numpy()
    return found


def _gather(bags: Sequence[Tensor], slides: np.ndarray, rows: np.ndarray) -> Tensor:
    tiles = torch.empty(len(rows), bags[0].shape[1])
    for slide in np.unique(slides):
        tiles[slides == slide] = bags[slide][rows[slides == slide]].float()
    return tiles
