"""The default way to take a step: one run, eagerly."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from milbench.models import Model
from milbench.training.batches import Example, collate, similar_sizes
from milbench.training.run import Run


class Stepper(Protocol):
    """Computes the gradients of one or more runs, for an optimiser that the loop owns."""

    parameters: Sequence[Tensor]

    def begin_epoch(self) -> Sequence[Run]:
        """The runs that take part in this epoch."""

    def backward(self, batches: Sequence[list[Example] | None]) -> Tensor:
        """Set the gradients from one batch per run, and return one loss per run.

        A run whose epoch is already over has None for its batch, and gets no gradient.
        """


class Eager:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.parameters: Sequence[Tensor] = [p for p in run.model.parameters() if p.requires_grad]
        torch.manual_seed(run.torch_seed + 1)  # for models that draw from torch's own generator

    def begin_epoch(self) -> Sequence[Run]:
        return [self.run]

    def backward(self, batches: Sequence[list[Example] | None]) -> Tensor:
        (batch,) = batches
        assert batch is not None
        for weight in self.parameters:
            weight.grad = None
        return accumulate_gradients(self.run.model, batch)


def accumulate_gradients(model: Model, batch: Sequence[Example]) -> Tensor:
    """Backpropagate the batch's mean loss, and return it with shape (1,)."""
    total = None
    for group in similar_sizes(batch):
        bag, targets = collate(group)
        loss = model.loss(model(bag), targets)
        if len(batch) > 1:
            loss = loss.sum(0, keepdim=True) / len(batch)
        loss.backward()
        total = loss.detach() if total is None else total + loss.detach()
    assert total is not None
    return total
