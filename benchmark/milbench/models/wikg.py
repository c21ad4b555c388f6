from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from milbench.models.base import BagByBag, Output
from milbench.models.blocks import TileLinear, class_margins
from milbench.options import Option

WIDTH = 512
SCORES_AT_ONCE = 2**24


class WiKG(BagByBag):
    """A slide as a knowledge graph (Li et al., CVPR 2024).

    Each tile's head links to the few tails that suit it best, and gathers them by attention; the
    tiles are then averaged. A tile's score is how far it alone favours the predicted class.
    """

    name = "wikg"

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        neighbours: Annotated[int, Option("links from each tile", ge=1, le=256)] = 6,
        link_score: Annotated[
            Literal["sums", "dot"], Option("two sums, as in the authors' code, or a dot product")
        ] = "sums",
        dropout: Annotated[float, Option("before the tiles are averaged", ge=0, lt=1)] = 0.3,
    ) -> None:
        super().__init__()
        self.neighbours, self.link_score = neighbours, link_score
        self.embed = TileLinear(features, WIDTH)
        self.to_head, self.to_tail, self.of_sum, self.of_product = (
            TileLinear(WIDTH, WIDTH) for _ in range(4)
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, classes))

    def one_bag(self, features: Tensor) -> Output:
        tiles = functional.leaky_relu(self.embed(features))
        tiles = (tiles + tiles.mean(1, keepdim=True)) / 2
        heads, tails = self.to_head(tiles), self.to_tail(tiles)[0]
        parts = heads[0].split(max(1, min(4096, SCORES_AT_ONCE // len(tails))))
        gathered = torch.cat([self._gather(part, tails) for part in parts])
        both = self.of_sum(heads + gathered), self.of_product(heads * gathered)
        tiles = self.dropout(functional.leaky_relu(both[0]) + functional.leaky_relu(both[1]))
        logits = self.head(tiles.mean(1))
        return Output(logits, class_margins(self.head, tiles, logits))

    def _gather(self, heads: Tensor, tails: Tensor) -> Tensor:
        with torch.no_grad():  # only the chosen links have a gradient, and they are scored again
            chosen = (heads @ tails.T).topk(min(self.neighbours, len(tails))).indices
        linked, heads = functional.embedding(chosen, tails), heads[:, None]
        shares = ((heads * linked).sum(2, keepdim=True) * WIDTH**-0.5).softmax(1)
        gates = (heads + heads.lerp(linked, shares)).tanh()
        scores = (
            linked.sum(2) * gates.sum(2) if self.link_score == "sums" else (linked * gates).sum(2)
        )
        return (scores.softmax(1)[..., None] * linked).sum(1)
