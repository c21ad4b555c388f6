"""Nearest tiles and clusters of tiles, for augmentations that are guided by them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from milbench.augment.base import Sample
from milbench.augment.draws import Draws

DISTANCES_AT_ONCE = 2**24
# A search among all tiles would grow with the square of the bag.
MOST_CANDIDATES = 1024


class PerBag[T]:
    """Computes something once for each stored training bag, and anew for any other."""

    def __init__(self) -> None:
        self._known: dict[int, T] = {}

    def get(self, sample: Sample, compute: Callable[[], T]) -> T:
        if sample.source is None:
            return compute()
        if sample.source not in self._known:
            self._known[sample.source] = compute()
        return self._known[sample.source]


def nearest(points: Tensor, k: int, among: Tensor | None = None) -> Tensor:
    """(N, up to k) rows of `among` nearest to each point; by default, the nearest other points."""
    others = points if among is None else among
    k = max(1, min(k, len(others) - (among is None)))
    lengths = others.square().sum(1)
    step = max(1, DISTANCES_AT_ONCE // len(others))
    found = []
    for start in range(0, len(points), step):
        # The squared distance, less the point's own length, which does not affect the order.
        distances = torch.addmm(lengths, points[start : start + step], others.T, alpha=-2)
        if among is None:
            distances.diagonal(start).fill_(torch.inf)
        found.append(distances.topk(k, largest=False).indices)
    return torch.cat(found)


def k_means(points: Tensor, centres: Tensor, rounds: int, cosine: bool = False) -> Tensor:
    """Each point's cluster, after Lloyd's rounds from these centres."""
    for _ in range(rounds):
        clusters = nearest(points, 1, functional.normalize(centres) if cosine else centres)[:, 0]
        centres = cluster_means(points, clusters)
    return clusters.unique(return_inverse=True)[1]


def cluster_means(points: Tensor, clusters: Tensor) -> Tensor:
    """Of the clusters that are not empty."""
    members = (clusters.unique()[:, None] == clusters).to(points.dtype)
    return members @ points / members.sum(1, keepdim=True)


def fixed_draws(tiles: Tensor) -> Draws:
    """For what is kept per bag: a resumed run computes it again, and must get the same."""
    return Draws(len(tiles), tiles.device.type)


def neighbours_within(points: Tensor, k: int) -> Tensor:
    """Like `nearest`, but a long bag is first halved, again and again, across its longest reach."""
    if len(points) <= 2 * max(MOST_CANDIDATES, k + 1):
        return nearest(points, k)
    end = points[(points - points.mean(0)).square().sum(1).argmax()]
    other_end = points[(points - end).square().sum(1).argmax()]
    order = (points @ (end - other_end)).argsort()
    found = [half[neighbours_within(points[half], k)] for half in order.tensor_split(2)]
    return torch.cat(found)[order.argsort()]
