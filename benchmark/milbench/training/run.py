"""One run's own state: its model, bags, random streams, history and stopping point."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from milbench.augment import Augmentation, Draws, Sample
from milbench.augment.base import Change
from milbench.errors import some
from milbench.models import Model
from milbench.training.batches import Example
from milbench.training.data import CappedBags, Part, Scaler
from milbench.training.predictor import Predictor
from milbench.training.settings import Training


class Run(Predictor):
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
        model = build_model(train.slides[0].features.shape[1], train.targets.shape[1])
        super().__init__(model, Scaler.fit(train.slides) if settings.standardize else None, device)
        self.settings = settings
        self.train = train
        self.validation = validation
        self.bags = CappedBags(train, settings.max_tiles, cap)
        self.augmentation = augmentation
        augmentation.fit(self.bags)

        self.active = True
        self.failure: str | None = None
        self.history: dict[str, list[float]] = {"train_loss": [], "val_loss": []}
        self.kept_epoch = 0
        self.kept_probabilities = torch.empty(0)
        """For the validation part, from the kept epoch."""
        self.after_validation: Callable[[Run], None] = lambda _: None
        self._kept_weights: dict[str, Tensor] | None = None
        self._steps: list[list[tuple[int, Change]]] = []

    def batches(self) -> Iterator[list[Example]]:
        """One epoch."""
        self.model.train()
        bags = list(self.augmentation.epoch(self.bags, self._mixing))
        bags = [bags[place] for place in self._order.rng.permutation(len(bags))]
        size = self.settings.batch_size
        self._steps = [bags[start : start + size] for start in range(0, len(bags), size)]
        for step in self._steps:
            yield [self._training_example(change(self.bags[i], self._mixing)) for i, change in step]

    def finish_epoch(self, step_losses: Sequence[float]) -> None:
        """Record the epoch, and decide whether the run goes on."""
        epoch = len(self.history["train_loss"]) + 1
        total = 0.0
        for step, loss in zip(self._steps, step_losses, strict=False):  # a stack pads the losses
            if not math.isfinite(loss):
                slides = some(self.train.slides[index].name for index, _ in step)
                return self._fail(f"the loss became {loss} in epoch {epoch}, on slide {slides}")
            total += loss * len(step)
        self.history["train_loss"].append(total / sum(map(len, self._steps)))
        self.active = epoch < self.settings.epochs
        if self.validation is None:
            self.kept_epoch = epoch
        else:
            self._validate(self.validation, epoch)
        return None

    def _validate(self, part: Part, epoch: int) -> None:
        targets = part.targets.to(self.device)[:, None]
        losses, probabilities = [], []
        for output, target in zip(self._outputs(part.slides), targets, strict=True):
            losses.append(self.model.loss(output, target))
            probabilities.append(self.model.probabilities(output))
        loss = torch.cat(losses).mean().item()
        if not math.isfinite(loss):
            return self._fail(f"the validation loss became {loss} in epoch {epoch}")
        if loss < min(self.history["val_loss"], default=math.inf):
            self.kept_epoch, self.kept_probabilities = epoch, torch.cat(probabilities).cpu()
            self._kept_weights = {name: x.clone() for name, x in self.model.state_dict().items()}
        self.history["val_loss"].append(loss)
        if epoch - self.kept_epoch == self.settings.patience:
            self.active = False
        self.after_validation(self)
        if not self.active and self._kept_weights is not None:
            self.model.load_state_dict(self._kept_weights)
        return None

    def _training_example(self, sample: Sample) -> Example:
        if not (width := self.model.noise_per_tile):
            return self._example(sample)
        return self._example(sample, self._noise.uniform(sample.features.shape[0], width))

    def _fail(self, reason: str) -> None:
        self.active = False
        self.failure = f"{reason}. Try a lower lr."
