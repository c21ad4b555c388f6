from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

from milbench.models import blocks
from milbench.models.base import Bag, Model, Output, Uniform
from milbench.options import Option

HEAD_WIDTHS = (128, 64)


class Chowder(Model):
    """Classifies a bag by its highest and lowest tile scores (Courtiol et al., 2018).

    s_i = scorer(x_i) has a score per class. One MLP, shared by the classes, turns a class's k
    highest and k lowest scores into its logit. A tile's score is how far its s_i pushes the
    predicted class's logit ahead of the others.
    """

    name = "chowder"
    usual_lr = 1e-3
    stackable = True

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        hidden: Annotated[int, Option("the scorer's width; 0 is linear", ge=0, le=16384)] = 128,
        extremes: Annotated[int, Option("k, the scores from each end", ge=1, le=10_000)] = 10,
        dropout: Annotated[float, Option("after the MLP's hidden layers", ge=0, lt=1)] = 0.0,
    ) -> None:
        super().__init__()
        self.classes, self.extremes, self.dropout = classes, extremes, dropout
        self.hidden = blocks.TileLinear(features, hidden) if hidden else None
        self.scorer = blocks.TileLinear(hidden or features, classes)
        widths = (2 * extremes, *HEAD_WIDTHS, 1)
        self.head = nn.ModuleList(map(nn.Linear, widths, widths[1:]))
        blocks.xavier(self, nn.init.xavier_uniform_)

    def notes(self, slide: int, uniform: Uniform) -> Tensor | None:
        return uniform(self.classes, sum(HEAD_WIDTHS)) if self.dropout else None

    def forward(self, bag: Bag) -> Output:
        # Only the extremes have a gradient. In a long bag it is cheaper to score them again.
        twice = bag.features.shape[1] > 4 * self.classes * self.extremes
        with torch.set_grad_enabled(torch.is_grad_enabled() and not twice):
            scores = self._score(bag.features)
        rows, filled = self._ends(scores.detach(), bag.mask)
        if twice:
            again = self._score(blocks.take_tiles(bag.features, rows.flatten(1)), few=True)
            own = again.unflatten(1, rows.shape[1:]).diagonal(0, 1, 3).mT
        else:
            own = scores.mT.gather(2, rows)
        logits = self._classify(own * filled, bag.notes)
        if self.training:
            return Output(logits, scores[..., 0])
        # Nothing makes the MLP rise with the scores, and about half of all fits fall.
        direction = (self._classify((own + 1) * filled, None) - logits).sum(1).sign().detach()
        margins = blocks.for_predicted_class(scores - scores.mean(2, keepdim=True), logits)
        return Output(logits, margins * direction[:, None])

    def _score(self, tiles: Tensor, few: bool = False) -> Tensor:
        """(B, N, C). Inside, tiles lie in columns, so an ensemble's products are contiguous."""
        if self.hidden is None and not few:
            return self.scorer(tiles)
        columns = tiles.flatten(0, 1).T
        if self.hidden is not None:
            hidden = _apply(self.hidden, columns) if few else self.hidden(tiles).flatten(0, 1).T
            columns = hidden.sigmoid_()
        return _apply(self.scorer, columns).unflatten(1, tiles.shape[:2]).permute(1, 2, 0)

    def _ends(self, scores: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The rows (B, C, 2k) of the extremes, and which of those places a short bag fills."""
        k = min(self.extremes, scores.shape[1])
        highest, lowest = (blocks.hide_padding(x, mask).mT.topk(k) for x in (scores, -scores))
        rows = torch.stack([highest.indices, lowest.indices], 2)
        filled = torch.stack([highest.values, lowest.values], 2) != -torch.inf
        if spare := self.extremes - k:
            rows, filled = (functional.pad(x, (0, spare)) for x in (rows, filled))
        return rows.flatten(2), filled.flatten(2)

    def _classify(self, ends: Tensor, noise: Tensor | None) -> Tensor:
        draws = (None, None) if noise is None else noise.split(HEAD_WIDTHS, -1)
        for layer, own in zip(self.head, draws, strict=False):
            ends = blocks.dropout(layer(ends).sigmoid(), own, self.dropout)
        return self.head[-1](ends).squeeze(2)


def _apply(layer: nn.Linear, columns: Tensor) -> Tensor:
    return (layer.weight @ columns).add_(layer.bias[:, None])
