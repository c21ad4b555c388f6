"""Members of one model that differ only in their first weights, and see the same bags."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call

from milbench.models import Bag, Model
from milbench.models.base import Uniform
from milbench.training.settings import Training

# The float32 values that members may hold at once. Past this, they go in several groups.
ROOM = {"cpu": 2**28, "cuda": 2**30}

Question = Callable[[Model, Bag, Tensor], tuple[Tensor, ...]]


class Opinion(NamedTuple):
    members: Tensor
    """(B, M, C): each member's score for each class."""
    scores: Tensor
    """(B, N), the members' mean."""


def assemble(
    build: Callable[[int, int], Model],
    width: int,
    classes: int,
    settings: Training,
    positive: int = 1,
) -> Model:
    """A run's untrained model. Other, if it is trained, comes after the `classes`."""
    has_other = settings.other_from is not None
    members = [build(width, classes + has_other) for _ in range(settings.members)]
    for member in members:
        member.sigmoid_head, member.has_other = settings.head == "sigmoid", has_other
        if member.uses_positive and not has_other:
            member.positive = positive
    if len(members) == 1:
        return members[0]
    stacks = members[0].stackable and type(members[0]).fit is Model.fit
    return StackedEnsemble(members, width) if stacks else Ensemble(members)


def training_losses(model: Model, bag: Bag, target: Tensor) -> Iterable[Tensor]:
    """Losses (..., B), a group of members at a time, so that each can be freed in turn."""
    if isinstance(model, Ensemble):
        return (losses for (losses,) in model.ask(_loss, bag, target))
    return _loss(model, bag, target)


def opinion(model: Model, bag: Bag, target: Tensor) -> Opinion:
    members, scores = map(torch.cat, zip(*_ask(model, _all, bag, target), strict=True))
    return Opinion(members.transpose(0, 1), scores.mean(0))


class Ensemble(Model):
    """Members that are asked one after another."""

    def __init__(self, members: Sequence[Model]) -> None:
        super().__init__()
        self.size = len(members)
        self.members: Any = nn.ModuleList(members)
        self._first = members[:1]  # in a list, which hides it from the state
        self.noise_per_tile, self.needs = members[0].noise_per_tile, members[0].needs
        self.usual_lr = members[0].usual_lr

    def fit(self, bag: Callable[[int], Tensor], targets: Tensor) -> None:
        for member in self.members:
            member.fit(bag, targets)

    def notes(self, slide: int, uniform: Uniform) -> Tensor | None:
        return self._first[0].notes(slide, uniform)

    def ask(self, question: Question, bag: Bag, target: Tensor) -> Iterator[Sequence[Tensor]]:
        for member in self.members:
            yield from _ask(member, question, bag, target)


class StackedEnsemble(Ensemble):
    """Members that are one batched computation, in which the bag is read once."""

    def __init__(self, members: Sequence[Model], width: int) -> None:
        super().__init__(members)
        self.members = nn.ModuleList()
        self.stacked = nn.ParameterDict()
        # A plain linear layer's matrices lie transposed, which is how their gradients arrive.
        plain = (name for name, layer in members[0].named_modules() if type(layer) is nn.Linear)
        self._transposed = {f"{name}.weight" for name in plain}
        for name, weight in members[0].named_parameters():
            rows = torch.stack(
                [self._turned(name, m.get_parameter(name).detach()) for m in members]
            )
            self.stacked[name.replace(".", "/")] = nn.Parameter(rows, weight.requires_grad)
        layers = [layer for layer in members[0].modules() if isinstance(layer, nn.Linear)]
        self._values_per_tile = width + 3 * sum(layer.out_features for layer in layers)

    def train(self, mode: bool = True) -> Self:
        self._first[0].train(mode)
        return super().train(mode)

    def ask(self, question: Question, bag: Bag, target: Tensor) -> Iterator[Sequence[Tensor]]:
        asking = Asking(self._first[0], question)

        def one(weights: dict[str, Tensor]) -> tuple[Tensor, ...]:
            return functional_call(asking, weights, (bag, target), tie_weights=False)

        values = bag.features.shape[:2].numel() * self._values_per_tile
        group = max(1, ROOM[bag.features.device.type] // values)
        named = [(key.replace("/", "."), rows) for key, rows in self.stacked.items()]
        for start in range(0, self.size, group):
            some = named if group >= self.size else [(n, x[start:][:group]) for n, x in named]
            yield torch.vmap(one)({f"model.{name}": self._turned(name, x) for name, x in some})

    def _turned(self, name: str, weight: Tensor) -> Tensor:
        return weight.mT if name in self._transposed else weight


class Asking(nn.Module):
    """A question as one call, since a loss may use weights of the model."""

    def __init__(self, model: Model, question: Question | None = None) -> None:
        super().__init__()
        self.model, self.question = model, question or _loss

    def forward(self, bag: Bag, target: Tensor) -> tuple[Tensor, ...]:
        return self.question(self.model, bag, target)


def _ask(model: Model, question: Question, bag: Bag, target: Tensor) -> Iterator[Sequence[Tensor]]:
    if isinstance(model, Ensemble):
        yield from model.ask(question, bag, target)
    else:
        yield [answer[None] for answer in question(model, bag, target)]


def _loss(model: Model, bag: Bag, target: Tensor) -> tuple[Tensor]:
    return (model.loss(model(bag), target),)


def _all(model: Model, bag: Bag, _: Tensor) -> tuple[Tensor, ...]:
    output = model(bag)
    return model.probabilities(output), output.scores
