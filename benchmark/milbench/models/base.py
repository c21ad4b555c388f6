"""What every model takes, returns and promises."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

Uniform = Callable[..., Tensor]
"""Draws a tensor of the given shape, uniform in [0, 1), from the run's own stream."""


class Bag(NamedTuple):
    """B bags of up to N tiles. Padding rows hold finite values that must change no output."""

    features: Tensor
    """(B, N, D)"""
    mask: Tensor | None = None
    """(B, N), true on real tiles. None when nothing is padded."""
    coords: Tensor | None = None
    """(B, N, 2), level-0 pixels. Given to models that need "coordinates"."""
    noise: Tensor | None = None
    """(B, N, `noise_per_tile`), uniform in [0, 1). Given in training only."""
    notes: Tensor | None = None
    """(B, ...), what the model's own `notes` gave for each bag. Given in training only."""


class Output(NamedTuple):
    logits: Tensor
    """(B, C)"""
    scores: Tensor
    """(B, N). A higher score means that the tile weighed more. Training ignores them."""
    extras: tuple[Tensor, ...] = ()
    """Whatever else the model's own `loss` and `probabilities` need."""


class Model(nn.Module):
    """Built as `Model(features, classes, **options)`; `forward` maps a Bag to an Output."""

    name: ClassVar[str]
    needs: frozenset[str] = frozenset()
    """Of "coordinates", "grid" (coordinates that lie on one) and "order"."""
    stackable: ClassVar[bool] = False
    """Whether `forward` and `loss` run under `torch.vmap`, with no buffers and no own draws."""
    replayable: ClassVar[bool] = False
    """Whether a step on one padded bag can be a CUDA graph in bfloat16. It is not inherited."""
    fewest_padded_tiles = 1
    """A replayed bag has at least this many."""
    usual_lr = 2e-4
    """Its learning rate where milbench decides how long to train."""
    noise_per_tile: int = 0
    """How many random numbers per tile the model wants in `Bag.noise`."""
    uses_positive = False
    """Whether it treats two classes differently, and so has to be told which is `positive`."""

    positive = 1
    sigmoid_head = False
    """Whether each class is scored on its own. These three are set after building."""
    has_other = False
    """Whether the last class is Other: bags that show none of the real classes."""

    def fit(self, bag: Callable[[int], Tensor], targets: Tensor) -> None:
        """Called once before training. `bag(i)` gives the (N, D) tiles of training slide i."""

    def notes(self, slide: int, uniform: Uniform) -> Tensor | None:
        """Whatever a training step needs for a whole bag, which is made from that slide."""
        return None

    def in_class_order(self, logits: Tensor) -> Tensor:
        """From logits whose second is the positive class's, so that names change nothing."""
        return logits if self.positive else logits.flip(-1)

    def loss(self, output: Output, target: Tensor) -> Tensor:
        """One loss per bag, for soft targets of shape (B, C)."""
        if self.sigmoid_head:
            return binary_cross_entropy(output.logits, target)
        return -(target * functional.log_softmax(output.logits, -1)).sum(-1)

    def probabilities(self, output: Output) -> Tensor:
        """(B, C), with rows that sum to 1 unless the head is sigmoid."""
        return output.logits.sigmoid() if self.sigmoid_head else output.logits.softmax(-1)


def binary_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return (functional.softplus(logits) - target * logits).mean(-1)


class BagByBag(Model):
    """A model that is written for one unpadded bag, and takes a batch one bag at a time."""

    def one_bag(self, features: Tensor) -> Output:
        """From (1, N, D) features."""
        raise NotImplementedError

    def unpadded(self, bag: Bag) -> Output:
        """Override this instead, to see the coordinates, noise and notes too."""
        return self.one_bag(bag.features)

    def forward(self, bag: Bag) -> Output:
        if bag.mask is None and len(bag.features) == 1:
            return self.unpadded(bag)
        shape = bag.features.shape[:2]
        mask = bag.features.new_ones(shape, dtype=torch.bool) if bag.mask is None else bag.mask
        outputs = []
        for row, real in enumerate(mask):
            coords, noise = (None if x is None else x[row, real][None] for x in bag[2:4])
            notes = None if bag.notes is None else bag.notes[row][None]
            alone = Bag(bag.features[row, real][None], None, coords, noise, notes)
            outputs.append(self.unpadded(alone))
        logits, scores, extras = zip(*outputs, strict=True)
        padded = bag.features.new_zeros(shape).masked_scatter(mask, torch.cat(scores, 1))
        return Output(torch.cat(logits), padded, tuple(map(torch.cat, zip(*extras, strict=True))))
