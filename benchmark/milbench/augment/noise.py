from typing import Annotated

import torch

from milbench.augment.base import Augmentation, Sample, TrainingBags
from milbench.augment.draws import Draws
from milbench.options import Option


class Noise(Augmentation):
    """Adds Gaussian noise to each feature, in proportion to its spread in the training part."""

    name = "noise"

    def __init__(
        self, *, sigma: Annotated[float, Option("in standard deviations", ge=0)] = 0.1
    ) -> None:
        self.sigma = sigma

    def fit(self, bags: TrainingBags) -> None:
        self.scale = self.sigma * bags.spread()

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        noisy = torch.addcmul(sample.features, draws.normal(*sample.features.shape), self.scale)
        return Sample(noisy, sample.target, sample.coords)
