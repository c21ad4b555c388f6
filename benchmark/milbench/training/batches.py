"""Turns bags of different sizes into a model's input."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from milbench.models import Bag

# Below this many padded feature values, one call on a padded batch beats a call per bag.
CHEAP_PADDING = 2**16


class Example(NamedTuple):
    """One bag as the model is to see it: augmented, standardised and not yet padded."""

    features: Tensor
    target: Tensor
    coords: Tensor | None = None
    noise: Tensor | None = None


def similar_sizes(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """Groups of bags in which padding wastes little."""
    group: list[Example] = []
    for example in sorted(examples, key=lambda example: -example.features.shape[0]):
        if group and group[0].features.numel() - example.features.numel() > CHEAP_PADDING:
            yield group
            group = []
        group.append(example)
    yield group


def collate(examples: Sequence[Example]) -> tuple[Bag, Tensor]:
    """One padded batch, and its targets."""
    if len(examples) == 1:
        (one,) = examples
        bag = Bag(one.features[None], None, _alone(one.coords), _alone(one.noise))
        return bag, one.target[None]
    features, targets, coords, noise = zip(*examples, strict=True)
    padded = pad_sequence(list(features), batch_first=True)
    sizes = torch.tensor([bag.shape[0] for bag in features])
    mask = (torch.arange(padded.shape[1]) < sizes[:, None]).to(padded.device, non_blocking=True)
    return Bag(padded, mask, _padded(coords), _padded(noise)), torch.stack(targets)


def _alone(values: Tensor | None) -> Tensor | None:
    return None if values is None else values[None]


def _padded(values: Sequence[Tensor | None]) -> Tensor | None:
    present = [value for value in values if value is not None]
    return pad_sequence(present, batch_first=True) if present else None
