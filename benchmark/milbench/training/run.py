"""One run's own state: its model, bags, random streams, history and stopping point."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from milbench.augment import Augmentation, Draws, Sample
from milbench.errors import some
from milbench.models import Model, Output
from milbench.training.batches import Example, collate
from milbench.training.data import CappedBags, Part, Scaler, Slide, on_device
from milbench.training.settings import Training


class Prediction(NamedTuple):
    probabilities: Tensor
    """(slides, C)"""
    scores: list[Tensor]
    """One score per tile of each slide, in stored order."""


class Run:
    """A model on one split. It is never given the test part's labels."""

    def __init__(
        self,
        build_model: Callable[[int, int], Model],
        augmentation: Augmentation,
        settings: Training,
        train: Part,
        validation: Part | None = None,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        # Separate streams keep comparisons paired: an augmentation does not shift the bags' order.
        weights, self._order, cap, self._mixing, self._noise = (
            Draws(stream, device) for stream in np.random.SeedSequence(seed).spawn(5)
        )
        self.torch_seed = int(weights.rng.integers(2**62))
        torch.manual_seed(self.torch_seed)
        self.model = build_model(train.slides[0].features.shape[1], train.targets.shape[1])
        self.model.to(device)
        self.scaler = (Scaler(train.slides) if settings.standardize else nn.Identity()).to(device)
        self.settings = settings
        self.train = train
        self.validation = validation
        self.bags = CappedBags(train, settings.max_tiles, cap)
        self.device = self.bags.targets.device
        self.augmentation = augmentation
        augmentation.fit(self.bags)

        self.active = True
        self.failure: str | None = None
        self.history: dict[str, list[float]] = {"train_loss": [], "val_loss": []}
        self.kept_epoch = 0
        self._kept_weights: dict[str, Tensor] | None = None
        self._steps: list[list[int]] = []

    def batches(self) -> Iterator[list[Example]]:
        """One epoch."""
        self.model.train()
        order = self._order.rng.permutation(len(self.bags)).tolist()
        size = self.settings.batch_size
        self._steps = [order[start : start + size] for start in range(0, len(order), size)]
        for step in self._steps:
            yield [self._training_example(index) for index in step]

    def finish_epoch(self, step_losses: Sequence[float]) -> None:
        """Record the epoch, and decide whether the run goes on."""
        epoch = len(self.history["train_loss"]) + 1
        total = 0.0
        for step, loss in zip(self._steps, step_losses, strict=False):  # a stack pads the losses
            if not math.isfinite(loss):
                slides = some(self.train.slides[index].name for index in step)
                return self._fail(f"the loss became {loss} in epoch {epoch}, on slide {slides}")
            total += loss * len(step)
        self.history["train_loss"].append(total / len(self.bags))
        self.active = epoch < self.settings.epochs
        if self.validation is None:
            self.kept_epoch = epoch
        else:
            self._validate(self.validation, epoch)
        return None

    def predict(self, slides: Sequence[Slide]) -> Prediction:
        """Score whole bags, without augmentation."""
        probabilities, scores = [], []
        for output in self._outputs(slides):
            probabilities.append(self.model.probabilities(output))
            scores.append(output.scores[0].cpu())
        return Prediction(torch.cat(probabilities).cpu(), scores)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the model's and the scaler's state."""
        state = self.model.state_dict(prefix="model.") | self.scaler.state_dict(prefix="scaler.")
        return {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}

    def _validate(self, part: Part, epoch: int) -> None:
        targets = part.targets.to(self.device)[:, None]
        outputs = zip(self._outputs(part.slides), targets, strict=True)
        loss = torch.cat([self.model.loss(*pair) for pair in outputs]).mean().item()
        if not math.isfinite(loss):
            return self._fail(f"the validation loss became {loss} in epoch {epoch}")
        if loss < min(self.history["val_loss"], default=math.inf):
            self.kept_epoch = epoch
            self._kept_weights = {name: x.clone() for name, x in self.model.state_dict().items()}
        self.history["val_loss"].append(loss)
        if epoch - self.kept_epoch == self.settings.patience:
            self.active = False
        if not self.active and self._kept_weights is not None:
            self.model.load_state_dict(self._kept_weights)
        return None

    @torch.no_grad()
    def _outputs(self, slides: Sequence[Slide]) -> Iterator[Output]:
        self.model.eval()
        no_target = torch.empty(0)
        for slide in slides:
            sample = on_device(Sample(slide.features, no_target, slide.coords), self.device)
            bag, _ = collate([self._example(sample)])
            yield self.model(bag)

    def _training_example(self, index: int) -> Example:
        sample = self.augmentation(self.bags[index], self._mixing)
        if not (width := self.model.noise_per_tile):
            return self._example(sample)
        return self._example(sample, self._noise.uniform(sample.features.shape[0], width))

    def _example(self, sample: Sample, noise: Tensor | None = None) -> Example:
        coords = sample.coords if "coordinates" in self.model.needs else None
        return Example(self.scaler.forward(sample.features), sample.target, coords, noise)

    def _fail(self, reason: str) -> None:
        self.active = False
        self.failure = f"{reason}. Try a lower lr."
