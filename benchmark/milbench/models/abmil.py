from typing import Annotated

from milbench.models import blocks
from milbench.models.base import Bag, Model, Output
from milbench.options import Option


class ABMIL(Model):
    """Attention-based MIL, plain or gated (Ilse et al., ICML 2018).

    h_i = ReLU(W x_i);  a = softmax_i(attention(h_i));  logits = head(Σ a_i h_i).
    A tile's score is its attention a_i.
    """

    name = "abmil"
    stackable = replayable = True

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        gated: Annotated[bool, Option("multiply the attention's tanh by a sigmoid gate")] = False,
        width: Annotated[int, Option("width of the tile embedding", ge=1, le=16384)] = 500,
        attention_width: Annotated[int, Option("width of the attention", ge=1, le=16384)] = 128,
        dropout: Annotated[float, Option("dropout on the tile embedding", ge=0, lt=1)] = 0.0,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.noise_per_tile = width if dropout else 0
        self.embed = blocks.TileLinear(features, width)
        self.head = blocks.AttentionHead(width, attention_width, classes, gated)

    def forward(self, bag: Bag) -> Output:
        tiles = self.embed(bag.features, spare_columns=not self.dropout).relu()
        tiles = blocks.dropout(tiles, bag.noise, self.dropout)
        return Output(*self.head(tiles, bag.mask))
