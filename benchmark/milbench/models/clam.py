from typing import Annotated, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from milbench.models.base import Bag, BagByBag, Output
from milbench.models.blocks import GatedAttention, TileLinear
from milbench.options import Option

WIDTH = 512


class CLAM(BagByBag):
    """Gated attention, with a loss that sets the most attended tiles apart from the least.

    L = w·CE(bag) + (1 − w)·Σ_c y_c L_c, where L_c is the instance loss if c were the class.
    Where Other is trained, its instance head learns that all tiles of an Other bag are Other, and
    that a real class's most attended tiles are not.
    A tile's score is its attention, for the predicted class where each class has its own.
    """

    branch_per_class: ClassVar[bool]

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        size: Annotated[Literal["small", "big"], Option("attention width 256 or 384")] = "small",
        dropout: Annotated[float, Option("on the embedding and the attention", ge=0, lt=1)] = 0.25,
        k: Annotated[int, Option("tiles from each end for the instance loss", ge=1)] = 8,
        bag_weight: Annotated[float, Option("the bag loss's share", gt=0, le=1)] = 0.7,
        instance_loss: Annotated[Literal["ce", "svm"], Option("svm is the smooth hinge")] = "ce",
        subtyping: Annotated[bool, Option("other classes' top tiles count as negatives")] = False,
    ) -> None:
        super().__init__()
        self.k, self.bag_weight, self.subtyping = k, bag_weight, subtyping
        self.fewest_padded_tiles = 2 * k
        self.margin = 1.0 if instance_loss == "svm" else 0.0
        self.embed = nn.Sequential(TileLinear(features, WIDTH), nn.ReLU(), nn.Dropout(dropout))
        branches = classes if self.branch_per_class else 1
        self.attention = GatedAttention(WIDTH, 256 if size == "small" else 384, branches, dropout)
        self.head = nn.Linear(WIDTH, classes)
        self.instance_heads = nn.Linear(WIDTH, 2 * classes)

    def forward(self, bag: Bag) -> Output:
        if (
            bag.mask is not None
            and len(bag.mask) == 1
            and torch.is_autocast_enabled(bag.mask.device.type)
        ):
            return self.one_bag(bag.features, bag.mask)  # a CUDA graph cannot drop the padding
        return super().forward(bag)

    def one_bag(self, features: Tensor, mask: Tensor | None = None) -> Output:
        tiles = self.embed(features)
        attention = self.attention(tiles)[0]
        if mask is not None:
            attention = attention.masked_fill(~mask, -torch.inf)
        attention = attention.softmax(1)
        pooled = (attention @ tiles[0]).expand(self.head.out_features, -1)
        logits = (pooled * self.head.weight).sum(1) + self.head.bias
        scores = attention.expand(len(logits), -1).index_select(0, logits.argmax()[None])
        return Output(
            logits[None], scores, (self._instance_losses(tiles[0], attention, mask)[None],)
        )

    def loss(self, output: Output, target: Tensor) -> Tensor:
        instances = (target * output.extras[0]).sum(-1)
        return instances.lerp(super().loss(output, target), self.bag_weight)

    def _instance_losses(self, tiles: Tensor, attention: Tensor, mask: Tensor | None) -> Tensor:
        classes, k = self.head.out_features, min(self.k, len(tiles) // 2)
        if not k:
            return tiles.new_zeros(classes)
        if mask is None:
            order = attention.argsort(1, descending=True)
            rows = torch.cat([order[:, :k], order[:, -k:]], 1)
        else:
            ranked = torch.stack([attention, -attention], 1).masked_fill(~mask, -torch.inf)
            rows = ranked.topk(k, sorted=False).indices.flatten(1)
        ends = tiles[rows.expand(classes, -1)]  # (C, 2k, WIDTH)
        pairs = self.instance_heads(ends).unflatten(-1, (classes, 2)).diagonal(0, 0, 2)
        top, bottom = (pairs[:, 1] - pairs[:, 0]).split(k)  # each (k, C): the lead of "positive"

        def cost(lead: Tensor) -> Tensor:
            return functional.softplus(self.margin - lead).mean(0)

        as_own, as_other = (cost(top) + cost(-bottom)) / 2, cost(-top)
        if self.has_other:
            as_own = torch.cat([as_own[:-1], (cost(top) + cost(bottom))[-1:] / 2])
        if self.subtyping:
            return (as_own + as_other.sum() - as_other) / classes
        if self.has_other:
            return torch.cat([(as_own[:-1] + as_other[-1]) / 2, as_own[-1:]])
        return as_own


class SingleBranchCLAM(CLAM):
    """CLAM with one attention for all classes (Lu et al., Nat Biomed Eng 2021)."""

    name = "clam_sb"
    branch_per_class, replayable = False, True


class MultiBranchCLAM(CLAM):
    """CLAM with an attention for each class (Lu et al., Nat Biomed Eng 2021)."""

    name = "clam_mb"
    branch_per_class = replayable = True
