"""A model with its scaler: all that it takes to score bags."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from milbench.augment import Sample
from milbench.models import Model, Output
from milbench.training.batches import Example, collate
from milbench.training.data import Scaler, Slide, on_device


class Prediction(NamedTuple):
    probabilities: Tensor
    """(slides, C)"""
    scores: list[Tensor]
    """One score per tile of each slide, in stored order."""


class Predictor:
    def __init__(self, model: Model, scaler: Scaler | None, device: str = "cpu") -> None:
        self.model = model.to(device)
        self.scaler = (scaler or nn.Identity()).to(device)
        self.device = torch.empty(0, device=device).device

    @staticmethod
    def from_weights(model: Model, weights: dict[str, Tensor], device: str = "cpu") -> "Predictor":
        """The inverse of `weights`."""
        own = {k.removeprefix("model."): x for k, x in weights.items() if k.startswith("model.")}
        model.load_state_dict(own)
        if "scaler.scale" not in weights:
            return Predictor(model, None, device)
        return Predictor(model, Scaler(weights["scaler.scale"], weights["scaler.shift"]), device)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the model's and the scaler's state."""
        state = self.model.state_dict(prefix="model.") | self.scaler.state_dict(prefix="scaler.")
        return {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}

    def predict(self, slides: Sequence[Slide]) -> Prediction:
        """Score whole bags, without augmentation."""
        probabilities, scores = [], []
        for output in self._outputs(slides):
            probabilities.append(self.model.probabilities(output))
            scores.append(output.scores[0].cpu())
        return Prediction(torch.cat(probabilities).cpu(), scores)

    @torch.no_grad()
    def _outputs(self, slides: Sequence[Slide]) -> Iterator[Output]:
        self.model.eval()
        no_target = torch.empty(0)
        for slide in slides:
            sample = on_device(Sample(slide.features, no_target, slide.coords), self.device)
            bag, _ = collate([self._example(sample)])
            yield self.model(bag)

    def _example(self, sample: Sample, noise: Tensor | None = None) -> Example:
        coords = sample.coords if "coordinates" in self.model.needs else None
        return Example(self.scaler.forward(sample.features), sample.target, coords, noise)
