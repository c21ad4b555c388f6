"""Augmentations of training bags, in feature space: one file per family."""

from milbench.augment.base import Augmentation, Sample, TrainingBags
from milbench.augment.draws import Draws

__all__ = ["Augmentation", "Draws", "Sample", "TrainingBags"]
