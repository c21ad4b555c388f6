"""One run's own state: its model, bags, random streams, history and stopping point."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from milbench.augment import Augmentation, Draws
from milbench.augment.base import Change
from milbench.errors import Refusal, some
from milbench.models import Model
from milbench.training import tumour
from milbench.training.batches import Example
from milbench.training.calibration import log_loss
from milbench.training.data import CappedBags, Part, sums_of
from milbench.training.ensemble import assemble
from milbench.training.predictor import Predictor
from milbench.training.scaling import Scaler
from milbench.training.settings import Training


class Run(Predictor):
    """A model on one split. It is never given the test part's labels."""

    progress: ClassVar[tuple[str, ...]] = (
        *("active", "failure", "history"),
        *("kept_epoch", "kept_scores", "_kept_weights"),
    )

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
        streams = [Draws(stream, device) for stream in np.random.SeedSequence(seed).spawn(6)]
        weights, others, *self._streams = streams
        self._order, cap, self._mixing, self._noise = self._streams
        self.torch_seed = int(weights.rng.integers(2**62))
        torch.manual_seed(self.torch_seed)
        width = train.slides[0].features.shape[1]
        model = assemble(build_model, width, train.targets.shape[1], settings, train.positive)
        scaler = Scaler.fit(sums_of(train.slides)) if settings.standardize else None
        selector = None
        if settings.selects_tiles:
            selector = tumour.Selector(width, settings.select_top, settings.select_above)
            selector.fit(train.slides)
        super().__init__(model, scaler, selector, device)
        self.settings = self._resolved(settings, model)
        self.train = train = self._prepared(train, others)
        self.validation = validation and self._prepared(validation, others)
        if settings.other_from and not train.targets[:, -1].any():
            raise Refusal("no training slide has tiles to learn Other from.")
        sizes = train.targets.sum(0).to(device)
        self.class_weights = sizes.sum() / (len(sizes) * sizes) if settings.class_weights else None
        self.bags = CappedBags(train, settings.max_tiles, cap)
        self.augmentation = augmentation
        augmentation.fit(self.bags)
        model.fit(lambda index: self.scaler(self.bags[index].features), self.bags.targets)

        self.precision = "float32"
        """Of its training steps. In 16 bits, the stepper standardises each bag itself."""
        self.active = True
        self.failure: str | None = None
        self.history: dict[str, list[float]] = {"train_loss": [], "val_loss": []}
        self.kept_epoch = 0
        self.kept_scores = torch.empty(0)
        """(slides, members, C) for the validation part, from the kept epoch."""
        self.after_validation: Callable[[Run], None] = lambda _: None
        self._kept_weights: dict[str, Tensor] | None = None
        self._steps: list[list[tuple[int, Change]]] = []

    def batches(self) -> Iterator[list[Example]]:
        """One epoch."""
        self.model.train()
        bags = list(self.augmentation.epoch(self.bags, self._mixing))
        bags = [bags[place] for place in self._drawn([index for index, _ in bags])]
        size = self.settings.batch_size
        self._steps = [bags[start : start + size] for start in range(0, len(bags), size)]
        self.bags.keeps_half = self.precision != "float32" and self.augmentation.takes_half
        self.bags.expect([index for index, _ in bags])
        for step in self._steps:
            yield [self._training_example(i, change) for i, change in step]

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
        return self._end_epoch(epoch)

    def state(self) -> dict[str, Any]:
        """All that has changed since it was built, between two epochs."""
        streams = [stream.state() for stream in self._streams]
        own = {name: getattr(self, name) for name in self.progress}
        return own | {"model": self.model.state_dict(), "streams": streams}

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        vars(self).update({name: state[name] for name in self.progress})
        for stream, stored in zip(self._streams, state["streams"], strict=True):
            stream.restore(stored)

    def _resolved(self, settings: Training, model: Model) -> Training:
        return settings.fixed()

    def _end_epoch(self, epoch: int) -> None:
        self.active = epoch != self.settings.epochs
        if self.validation is None:
            self.kept_epoch = epoch
        else:
            self._validate(self.validation, epoch)

    def _validation_scores(self) -> Tensor:
        assert self.validation is not None
        return torch.cat([each.members for each in self._opinions(self.validation.slides)]).cpu()

    def _validation_weights(self) -> Tensor:
        assert self.validation is not None
        targets = self.validation.targets.cpu()
        return 1 / (targets @ targets.sum(0)) if self.settings.balances else targets.sum(1)

    def _validate(self, part: Part, epoch: int) -> None:
        scores, weights = self._validation_scores(), self._validation_weights()
        losses = log_loss(scores, part.targets.cpu()[:, None], self.settings.head == "sigmoid")
        loss = (losses.mean(1) @ weights / weights.sum()).item()
        if not math.isfinite(loss):
            return self._fail(f"the validation loss became {loss} in epoch {epoch}")
        if loss < min(self.history["val_loss"], default=math.inf):
            self.kept_epoch, self.kept_scores = epoch, scores
            self._kept_weights = {name: x.clone() for name, x in self.model.state_dict().items()}
        self.history["val_loss"].append(loss)
        if epoch - self.kept_epoch == self.settings.patience:
            self.active = False
        self.after_validation(self)
        if not self.active and self._kept_weights is not None:
            self.model.load_state_dict(self._kept_weights)
        return None

    def _prepared(self, part: Part, draws: Draws) -> Part:
        if self.settings.other_from == "non_tumour":
            part = tumour.with_other(part, tumour.bags_without_tumour(part, draws.rng))
        elif self.settings.other_from:
            part = tumour.with_other(part, part.others)
        slides, unnormalised = self._selected(part.slides), self._selected(part.unnormalised)
        return replace(part, slides=slides, unnormalised=unnormalised)

    def _drawn(self, slides: list[int]) -> np.ndarray:
        """An epoch's places in a list of bags, which were made from these slides."""
        if not self.settings.balanced_sampling:
            return self._order.rng.permutation(len(slides))
        labels = self.train.targets.argmax(1).cpu().numpy()[slides]
        odds = 1 / np.bincount(labels)[labels]
        return self._order.rng.choice(len(slides), len(slides), p=odds / odds.sum())

    def _training_example(self, slide: int, change: Change) -> Example:
        sample, width = change(self.bags[slide], self._mixing), self.model.noise_per_tile
        noise = self._noise.uniform(sample.features.shape[0], width) if width else None
        if self.precision != "float32":
            return Example(sample.features, sample.target, noise=noise)
        return self._example(sample, noise, self.model.notes(slide, self._noise.uniform))

    def _fail(self, reason: str) -> None:
        self.active = False
        self.failure = f"{reason}. Try a lower lr."
