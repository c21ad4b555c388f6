"""Folds within a training part, for what is chosen without the test part."""

import copy
from collections.abc import Callable

import numpy as np

from milbench.augment import Augmentation
from milbench.models import Model
from milbench.training.data import Part
from milbench.training.run import Run
from milbench.training.settings import Training

FOLDS = 5


class NestedRun(Run):
    """A run that can be built again on a fold of its own training part."""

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
        self._recipe = build_model, copy.deepcopy(augmentation), settings, train, seed, device
        super().__init__(build_model, augmentation, settings, train, validation, seed, device)

    def inner_folds(self) -> np.ndarray:
        return inner_folds(self._recipe[3], self.torch_seed)

    def on_fold[R: Run](self, kind: type[R], held_out: np.ndarray) -> R:
        build_model, unfitted, settings, train, seed, device = self._recipe
        parts = train.subset(~held_out), train.subset(held_out)
        return kind(build_model, copy.deepcopy(unfitted), settings, *parts, seed, device)


def inner_folds(part: Part, seed: int) -> np.ndarray:
    """(folds, slides), true where a slide is held out. Patients stay whole, and classes even.

    A class's only patient is never held out, so each fold leaves some of every class to learn from.
    """
    labels = part.targets.argmax(1).cpu().numpy()
    patients = np.unique(part.patients or range(len(labels)), return_inverse=True)[1]
    has_class = np.zeros((patients.max() + 1, part.targets.shape[1]), bool)
    has_class[patients, labels] = True
    sizes = has_class.sum(0)
    rarest = np.where(has_class, sizes * len(sizes) + np.arange(len(sizes)), np.inf).argmin(1)
    shuffled = np.random.default_rng(seed).permutation(len(rarest))
    dealt = shuffled[np.argsort(rarest[shuffled], kind="stable")]
    folds = np.argsort(dealt) % FOLDS
    held_out = folds == np.arange(FOLDS)[:, None]
    held_out &= ~(((~held_out) @ has_class == 0) @ has_class.T)
    return held_out[held_out.any(1)][:, patients]
