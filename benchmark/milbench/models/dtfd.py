from typing import Annotated, Literal

import torch
from torch import Tensor

from milbench.errors import Refusal
from milbench.models.base import BagByBag, Output
from milbench.models.blocks import AttentionHead, TileLinear
from milbench.options import Option

WIDTH = 512


class DTFD(BagByBag):
    """Double-tier feature distillation (Zhang et al., CVPR 2022).

    Tier 1 classifies random pseudo-bags. Tier 2 classifies what they pass up, and does not train
    tier 1. A tile's score is its attention within its pseudo-bag.
    """

    name = "dtfd"

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        pseudo_bags: Annotated[int, Option("how many to cut a bag into", ge=1)] = 4,
        distil: Annotated[
            Literal["afs", "maxs", "maxmins"],
            Option("pass up the pooled tile, the top one, or the top and the bottom"),
        ] = "afs",
    ) -> None:
        super().__init__()
        if distil != "afs" and classes > 2:
            raise Refusal(f"`distil: {distil}` ranks tiles for one of two classes. Use afs.")
        self.pseudo_bags, self.distil = pseudo_bags, distil
        self.uses_positive = distil != "afs"
        self.embed = TileLinear(features, WIDTH, bias=False)
        self.first, self.second = (AttentionHead(WIDTH, 128, classes, gated=True) for _ in range(2))

    def one_bag(self, features: Tensor) -> Output:
        tiles = self.embed(features).relu()[0]
        scores, costs, passed = tiles.new_empty(len(tiles)), [], []
        for rows in self._shuffle(features[0]).tensor_split(min(self.pseudo_bags, len(tiles))):
            logits, attention = self.first((own := tiles[rows])[None], None)
            costs.append(-logits.log_softmax(1))
            scores[rows] = attention[0].detach()
            passed.append(self._distil(own, attention[0]))
        logits, _ = self.second(torch.cat(passed)[None], None)
        return Output(logits, scores[None], (torch.stack(costs).mean(0),))

    def loss(self, output: Output, target: Tensor) -> Tensor:
        return super().loss(output, target) + (target * output.extras[0]).sum(-1)

    def _shuffle(self, features: Tensor) -> Tensor:
        if self.training:
            return torch.randperm(len(features), device=features.device)
        # A bag is always cut the same way for scoring, whatever order its tiles come in.
        order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))
        return features.sum(1).argsort()[order]

    @torch.no_grad()
    def _distil(self, tiles: Tensor, attention: Tensor) -> Tensor:
        if self.distil == "afs":
            return attention[None] @ tiles
        heads = self.first.project.weight
        negative, positive = heads[1 - self.positive], heads[self.positive]
        lead = attention * (tiles @ (positive - negative))
        ends = torch.stack([lead.argmax(), lead.argmin()])
        return tiles[ends if self.distil == "maxmins" else ends[:1]]
