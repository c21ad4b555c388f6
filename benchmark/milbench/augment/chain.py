from collections.abc import Sequence
from typing import Annotated

from milbench.augment.base import Augmentation, Sample, TrainingBags
from milbench.augment.draws import Draws
from milbench.augment.generated import WithGan
from milbench.components import Component
from milbench.errors import Refusal
from milbench.options import Option


class Chain(Augmentation):
    """Several augmentations, one after another. A step's partners are unaugmented bags."""

    name = "chain"

    def __init__(
        self,
        *,
        steps: Annotated[Sequence[Component[Augmentation]], Option("a list of augmentations")],
    ) -> None:
        self.steps = [step.build() for step in steps]
        for number, step in enumerate(self.steps, 1):
            if isinstance(step, WithGan):
                raise Refusal(f"{step.name} cannot be a step of a chain. Use it on its own.")
            self.moves_tiles |= step.moves_tiles
            if lost := step.needs & self.destroys:
                raise Refusal(f"step {number} needs the tiles' {min(lost)}. Put it earlier.")
            self.needs, self.destroys = self.needs | step.needs, self.destroys | step.destroys

    def fit(self, bags: TrainingBags) -> None:
        for step in self.steps:
            step.fit(bags)

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        for step in self.steps:
            sample = step(sample, draws)
        return sample
