from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Annotated

from milbench.augment.base import Augmentation, Change, Sample, TrainingBags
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
            self.uses_unnormalised |= step.uses_unnormalised
            if lost := step.needs & self.destroys:
                raise Refusal(f"step {number} needs the tiles' {min(lost)}. Put it earlier.")
            self.needs, self.destroys = self.needs | step.needs, self.destroys | step.destroys

    def fit(self, bags: TrainingBags) -> None:
        for step in self.steps:
            step.fit(bags)

    def epoch(self, bags: TrainingBags, draws: Draws) -> Iterator[tuple[int, Change]]:
        """A bag is shown once for each way through the steps' own epochs."""
        by_step: list[dict[int, list[Change]]] = []
        for step in self.steps:
            by_step.append(defaultdict(list))
            for index, change in step.epoch(bags, draws):
                by_step[-1][index].append(change)
        for index in range(len(bags)):
            for chosen in product(*(changes[index] for changes in by_step)):
                yield index, partial(_in_turn, chosen)

    def __call__(self, sample: Sample, draws: Draws) -> Sample:
        return _in_turn(self.steps, sample, draws)


def _in_turn(changes: Sequence[Change], sample: Sample, draws: Draws) -> Sample:
    for change in changes:
        sample = change(sample, draws)
    return sample
