from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from milbench.models.base import Bag, Model, Output, binary_cross_entropy
from milbench.models.blocks import (
    TileLinear,
    TileTanh,
    for_predicted_class,
    hide_padding,
    take_tiles,
)
from milbench.options import Option

QUERY_WIDTH = 128


class DSMIL(Model):
    """Dual-stream MIL (Li et al., CVPR 2021).

    Instance stream: s_i = W x_i; the critical tile m_c of class c has the highest s_ic.
    Embedding stream: a_ic = softmax_i(⟨q_i, q_mc⟩ / √128); b_c = Σ a_ic v_i; logits = head(b).
    A tile's score is its attention for the predicted class.

    With `instance_weight: 0` no gradient reaches W, so an untrained projection picks the
    critical tiles.
    """

    name = "dsmil"
    stackable = True
    usual_lr = 6e-4

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        query: Annotated[
            Literal["nonlinear", "linear"], Option("two layers, or one (several times faster)")
        ] = "nonlinear",
        value: Annotated[
            Literal["identity", "linear"], Option("linear, with a linear query, is the 2021 form")
        ] = "identity",
        instance_weight: Annotated[
            float,
            Option("the instance stream's share: 0.5 dual-stream, 0 embedding-based", ge=0, lt=1),
        ] = 0.5,
    ) -> None:
        super().__init__()
        self.instance_weight = instance_weight
        self.instance = nn.Linear(features, classes).requires_grad_(instance_weight > 0)
        self.query: nn.Module = TileLinear(features, QUERY_WIDTH)
        if query == "nonlinear":
            self.query = nn.Sequential(
                self.query, nn.ReLU(), TileLinear(QUERY_WIDTH, QUERY_WIDTH), TileTanh()
            )
        self.value = nn.Linear(features, features) if value == "linear" else nn.Identity()
        self.head = nn.Linear(classes * features, classes)

    def forward(self, bag: Bag) -> Output:
        tiles = bag.features
        # Products keep the classes in the rows, (B, C, N): the other way is many times slower.
        with torch.no_grad():  # only the chosen rows have a gradient, and they are scored again
            critical = hide_padding((self.instance.weight @ tiles.mT).mT, bag.mask).argmax(1)
        chosen = take_tiles(tiles, critical)
        instance_logits = (chosen * self.instance.weight).sum(-1) + self.instance.bias

        critical_queries = self.query(chosen) * QUERY_WIDTH**-0.5
        if isinstance(self.query, nn.Linear):
            # ⟨W x + b, q⟩ = ⟨x, Wᵀq⟩ + a constant that the softmax cancels: Q is never formed.
            similarity = (critical_queries @ self.query.weight) @ tiles.mT
        else:
            similarity = critical_queries @ self.query(tiles).mT
        attention = hide_padding(similarity.mT, bag.mask).mT.softmax(2)

        # The weights sum to 1, so a linear value layer can come after the pooling.
        logits = self.head(self.value(attention @ tiles).flatten(1))
        scores = for_predicted_class(attention.detach().mT, logits)
        return Output(logits, scores, (instance_logits,))

    def loss(self, output: Output, target: Tensor) -> Tensor:
        embedding, instance = (
            binary_cross_entropy(logits, target) for logits in (output.logits, *output.extras)
        )
        return embedding.lerp(instance, self.instance_weight)

    def probabilities(self, output: Output) -> Tensor:
        embedding, instance = (x.double().sigmoid() for x in (output.logits, *output.extras))
        per_class = embedding.lerp(instance, self.instance_weight).clamp_min(1e-300)
        total = 1 if self.sigmoid_head else per_class.sum(-1, keepdim=True)
        return (per_class / total).to(output.logits.dtype)
