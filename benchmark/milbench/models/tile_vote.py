from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor, nn

from milbench.errors import Refusal
from milbench.models.base import Bag, BagByBag, Output, Uniform
from milbench.models.blocks import TileLinear
from milbench.models.logistic import fit_logistic, some_rows
from milbench.options import Option

FOLDS = 3


class TileVote(BagByBag):
    """No MIL: a tile classifier, trained in two rounds, whose surest tiles decide.

    In round one, tiles take their slide's label, and a logistic regression is fitted with each
    third of the slides left out. In round two, a tile whose out-of-fold probability of that label
    is below `low` counts as irrelevant, one above `high` keeps the label, and the rest are dropped.
    A tile's score is the mean of its best class's probability and that of being relevant.
    """

    name = "tile_vote"

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        top: Annotated[int, Option("tiles whose probabilities are averaged", ge=1)] = 5,
        low: Annotated[float, Option("less confidence makes a tile irrelevant", ge=0, le=1)] = 0.3,
        high: Annotated[float, Option("more lets it keep the slide's label", ge=0, lt=1)] = 0.6,
        width: Annotated[int, Option("of the second round's hidden layer", ge=1, le=16384)] = 128,
    ) -> None:
        super().__init__()
        if low > high:
            raise Refusal("low must not exceed high.")
        self.top, self.low, self.high, self.classes = top, low, high, classes
        self.first_round = nn.ModuleList(nn.Linear(features, classes) for _ in range(FOLDS))
        self.first_round.requires_grad_(False)
        self.classify = nn.Sequential(
            TileLinear(features, width), nn.ReLU(), nn.Linear(width, classes + 1)
        )
        self._folds = torch.zeros(0)

    def fit(self, bag: Callable[[int], Tensor], targets: Tensor) -> None:
        self._folds = targets.argmax(1).argsort(stable=True).argsort() % FOLDS
        bags = [x[some_rows(len(x), len(targets))] for x in map(bag, range(len(targets)))]
        sizes = torch.tensor([len(tiles) for tiles in bags], device=targets.device)
        tiles, slides = torch.cat(bags), torch.repeat_interleave(sizes)
        labels = (targets / sizes[:, None])[slides]
        for fold, layer in enumerate(self.first_round):
            assert isinstance(layer, nn.Linear)
            others = self._folds[slides] != fold
            fit_logistic(layer, tiles[others], labels[others])

    def notes(self, slide: int, uniform: Uniform) -> Tensor:
        return self._folds[slide]

    def unpadded(self, bag: Bag) -> Output:
        tiles = bag.features[0]
        logits = self.classify(bag.features)[0]
        shares = logits.sigmoid() if self.sigmoid_head else logits.softmax(1)
        scores = (shares[:, :-1].amax(1) + 1 - shares[:, -1]) / 2
        votes = shares[scores.topk(min(self.top, len(tiles))).indices, :-1].mean(0, keepdim=True)
        verdict = votes.logit(1e-7) if self.sigmoid_head else votes.clamp_min(1e-30).log()
        if bag.notes is None:
            return Output(verdict, scores[None])
        confidence = self.first_round[int(bag.notes[0])](tiles).softmax(1)
        return Output(verdict, scores[None], (self._costs(logits, confidence)[None],))

    def loss(self, output: Output, target: Tensor) -> Tensor:
        if not output.extras:  # outside training, a bag is judged by its vote
            return super().loss(output, target)
        return (target * output.extras[0]).sum(-1)

    def _costs(self, logits: Tensor, confidence: Tensor) -> Tensor:
        """The mean loss of the relabelled tiles, for each class that the slide could be of."""
        labels = torch.eye(self.classes + 1, dtype=logits.dtype, device=logits.device)
        losses = super().loss(Output(logits[:, None], logits), labels)
        irrelevant = confidence < self.low
        # Without this, a class whose tiles are all like the others' would never be learned.
        kept = (confidence > self.high) | (confidence == confidence.amax(0))
        total = (kept * losses[:, :-1] + (irrelevant & ~kept) * losses[:, -1:]).sum(0)
        return total / (kept | irrelevant).sum(0)
