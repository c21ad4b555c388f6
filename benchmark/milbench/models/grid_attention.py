from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

from milbench.grid import cells_of, lay_out
from milbench.models.base import Bag, BagByBag, Output
from milbench.options import Option


class GridAttention(BagByBag):
    """A convolution on the map of features, with min and max attention (Brancati et al., 2021).

    T = conv(G). Keeping only each 2 × 2 window's maximum, or minimum, and a softmax over all cells
    give two attention maps per filter, which pool G. Cells without a tile hold zeros.
    A tile's score is its mean attention.
    """

    name = "grid_attention"
    needs = frozenset({"coordinates", "grid"})

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        filters: Annotated[int, Option("of the 3 × 3 convolution", ge=1, le=4096)] = 64,
        dropout: Annotated[float, Option("on the logits, as published", ge=0, lt=1)] = 0.2,
    ) -> None:
        super().__init__()
        self.convolve = nn.Conv2d(features, filters, 3, padding=1)
        self.head = nn.Sequential(nn.Linear(2 * filters * features, classes), nn.Dropout(dropout))

    def unpadded(self, bag: Bag) -> Output:
        assert bag.coords is not None
        tiles, (cells, _) = bag.features[0], cells_of(bag.coords[0])
        image = lay_out(tiles, cells, tiles.new_zeros(tiles.shape[1]), least=3)
        maps = min_max_attention(self.convolve(image[None].permute(0, 3, 1, 2))[0])
        attention = maps[:, cells[:, 1], cells[:, 0]]  # the other cells add nothing to the sum
        return Output(self.head((attention @ tiles).relu().view(1, -1)), attention.mean(0)[None])


def min_max_attention(responses: Tensor) -> Tensor:
    """From (filters, H, W), the maps of the maxima and then of the minima: (2·filters, H, W)."""
    _, places = functional.max_pool2d(
        torch.cat([responses, -responses]).detach(), 2, return_indices=True
    )
    both, places = responses.flatten(1).repeat(2, 1), places.flatten(1)
    kept = torch.zeros_like(both).scatter(1, places, both.gather(1, places))
    return kept.softmax(1).view(-1, *responses.shape[1:])
