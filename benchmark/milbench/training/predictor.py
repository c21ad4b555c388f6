"""A model with its scaler and its choice of tiles: all that it takes to score bags."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from milbench.augment import Sample
from milbench.models import Model
from milbench.training.batches import Example, collate
from milbench.training.calibration import Calibration
from milbench.training.data import Slide, on_device
from milbench.training.ensemble import Opinion, opinion
from milbench.training.scaling import Scaler
from milbench.training.tumour import Selector


class Prediction(NamedTuple):
    members: Tensor
    """(slides, M, C): each member's score for each class."""
    scores: list[Tensor]
    """One score per tile of each slide, in stored order. NaN for a tile that was not selected."""

    @property
    def probabilities(self) -> Tensor:
        """(slides, C), the members' mean."""
        return (self.members / self.members.sum(2, keepdim=True)).mean(1)


class Predictor:
    def __init__(
        self,
        model: Model,
        scaler: Scaler | None,
        selector: Selector | None = None,
        device: str = "cpu",
    ) -> None:
        self.model, self.scaler, self.selector = model, scaler or nn.Identity(), selector
        parts = {"model": model, "scaler": self.scaler, "selector": selector or nn.Identity()}
        self._parts = nn.ModuleDict(parts).to(device)
        self.device = torch.empty(0, device=device).device

    @staticmethod
    def from_weights(
        model: Model, width: int, weights: dict[str, Tensor], device: str = "cpu"
    ) -> "Predictor":
        """The inverse of `weights`."""
        scaler = Scaler(**scaling) if (scaling := _named("scaler", weights)) else None
        selector = Selector(width) if "selector.top" in weights else None
        predictor = Predictor(model, scaler, selector, device)
        if calibration := _named("calibration", weights):
            predictor.calibrate(Calibration(**calibration))
        predictor._parts.load_state_dict(weights)
        return predictor

    def calibrate(self, calibration: Calibration) -> None:
        self._parts["calibration"] = calibration

    def weights(self) -> dict[str, Tensor]:
        """A copy of all its state."""
        state = self._parts.state_dict()
        return {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}

    def predict(self, slides: Sequence[Slide]) -> Prediction:
        """Score whole bags, without augmentation."""
        members, scores = [], []
        chosen = self._selected(slides)
        for slide, found in zip(chosen, self._opinions(chosen), strict=True):
            members.append(found.members)
            own = found.scores[0].cpu()
            if slide.rows is not None:
                own = own.new_full([len(slide.features)], torch.nan).index_copy(0, slide.rows, own)
            scores.append(own)
        calibration = self._parts["calibration"] if "calibration" in self._parts else nn.Identity()
        return Prediction(calibration(torch.cat(members).cpu()), scores)

    def _selected(self, slides: Sequence[Slide]) -> Sequence[Slide]:
        return slides if self.selector is None else self.selector.thin(slides)

    @torch.no_grad()
    def _opinions(self, slides: Sequence[Slide]) -> Iterator[Opinion]:
        self.model.eval()
        target = torch.empty(0, device=self.device)
        for slide in slides:
            features, coords = slide.bag()
            sample = on_device(Sample(features, target, coords), self.device)
            yield opinion(self.model, *collate([self._example(sample)]))

    def _example(self, sample: Sample, *drawn: Tensor | None) -> Example:
        coords = sample.coords if "coordinates" in self.model.needs else None
        return Example(self.scaler.forward(sample.features), sample.target, coords, *drawn)


def _named(part: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(f"{part}."): x for k, x in weights.items() if k.startswith(f"{part}.")}
