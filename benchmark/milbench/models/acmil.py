from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

from milbench.models.base import BagByBag, Output
from milbench.models.blocks import GatedAttention, TileLinear
from milbench.options import Option


class ACMIL(BagByBag):
    """Attention-challenging MIL (Zhang et al., ECCV 2024).

    Several attention branches are pushed apart, and in training each loses some of its top tiles.
    L = CE(bag) + mean CE(branch) + mean cosine between the branches' attentions.
    A tile's score is its mean attention.
    """

    name = "acmil"

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        branches: Annotated[int, Option("attention branches", ge=1, le=64)] = 5,
        top: Annotated[int, Option("most attended tiles that may be masked", ge=0)] = 10,
        mask_share: Annotated[float, Option("the share of those that is", ge=0, lt=1)] = 0.6,
    ) -> None:
        super().__init__()
        self.top, self.mask_share = top, mask_share
        width = 128 if features == 384 else max(1, features // 2)
        self.embed = TileLinear(features, width, bias=False)
        self.attention = GatedAttention(width, 128, branches)
        self.branch_heads = nn.ModuleList(nn.Linear(width, classes) for _ in range(branches))
        self.head = nn.Linear(width, classes)

    def one_bag(self, features: Tensor) -> Output:
        tiles = self.embed(features).relu()
        logits = self.attention(tiles)[0]
        if self.training:
            top = logits.topk(min(self.top, logits.shape[1])).indices
            chosen = torch.rand(top.shape, device=top.device).argsort()
            masked = top.gather(1, chosen[:, : int(top.shape[1] * self.mask_share)])
            logits = logits.scatter(1, masked, -torch.inf)
        attention = logits.softmax(1)
        pooled = attention @ tiles[0]
        branch_logits = torch.stack(
            [head(z) for head, z in zip(self.branch_heads, pooled, strict=True)]
        )
        unit = functional.normalize(attention)
        likeness = (unit @ unit.T).triu(1).sum() / max(1, len(unit) * (len(unit) - 1) // 2)
        costs = likeness - branch_logits.log_softmax(1).mean(0)  # for each class, were it the label
        return Output(self.head(pooled.mean(0))[None], attention.mean(0)[None], (costs[None],))

    def loss(self, output: Output, target: Tensor) -> Tensor:
        return super().loss(output, target) + (target * output.extras[0]).sum(-1)
