from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from milbench.models.base import Bag, Model, Output
from milbench.models.blocks import TileLinear, for_predicted_class, hide_padding, take_tiles
from milbench.options import Option

INSTANCE_WIDTH = 512
INSTANCE_DROPOUT = 0.25


class MaxPool(Model):
    """Max pooling, over each feature or over the tiles' own predictions.

    `embedding`: a linear head on the per-feature maximum.
    `instance`: a two-layer classifier scores every tile, and the bag takes the logits of the tile
    that is surest of the positive class, or of any class when there are more than two.
    """

    name = "max"

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        pool: Annotated[
            Literal["embedding", "instance"], Option("what the maximum is taken over")
        ] = "embedding",
    ) -> None:
        super().__init__()
        self.pool, self.uses_positive = pool, pool == "instance"
        self.head: nn.Module = nn.Linear(features, classes)
        self.usual_lr = 2e-3 if pool == "embedding" else Model.usual_lr
        if pool == "instance":
            self.head = nn.Sequential(
                TileLinear(features, INSTANCE_WIDTH),
                nn.ReLU(),
                nn.Dropout(INSTANCE_DROPOUT),
                nn.Linear(INSTANCE_WIDTH, classes),
            )

    def forward(self, bag: Bag) -> Output:
        if self.training and self.pool == "embedding":  # the scores would cost a second pass
            return Output(self._pooled(bag), bag.features[..., 0])
        tile_logits = self.head(bag.features)
        with torch.no_grad():
            sureness = hide_padding(tile_logits.log_softmax(-1), bag.mask)
        if self.pool == "embedding":
            logits = self._pooled(bag)
            return Output(logits, for_predicted_class(sureness, logits).exp())
        ranking = sureness[..., 1] if sureness.shape[-1] == 2 else sureness.amax(-1)
        logits = take_tiles(tile_logits, ranking.argmax(1, keepdim=True)).squeeze(1)
        return Output(self.in_class_order(logits), ranking.exp())

    def _pooled(self, bag: Bag) -> Tensor:
        return self.head(hide_padding(bag.features, bag.mask).amax(1))
