"""All that a worker needs to know of a run or a search, and the keys that follow from it."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from milbench.augment import Augmentation, gan
from milbench.augment.gan import Gan
from milbench.components import Component
from milbench.models import Model
from milbench.search_space import Space, chosen
from milbench.storage import content_key, keyed
from milbench.training.classification import lower_is_better
from milbench.training.settings import Training

VERSION = 1  # raise it when the same inputs would train another model


@dataclass(frozen=True)
class SplitData:
    """One feature set under one split. The test part's labels never reach a worker."""

    files: dict[str, str]
    """Each usable slide's feature key. All splits of a feature set share this mapping."""
    classes: list[str]
    train: dict[str, int]
    val: dict[str, int]
    test: list[str]
    unnormalised: dict[str, str] = field(default_factory=dict)
    """Keys of the same slides without stain normalisation, if the augmentation wants them."""
    tumour: dict[str, str] = field(default_factory=dict)
    """Keys of the tiles' shares in drawn regions, if wanted. Never of a test slide."""
    others: dict[str, str] = field(default_factory=dict)
    """Keys of the slides from which it learns Other."""
    positive: int | None = None
    patients: list[int] = field(default_factory=list)
    """Of the training slides, numbered as they first appear."""

    @cached_property
    def files_key(self) -> str:
        return content_key(list(self.files.values()))

    @cached_property
    def fitting_key(self) -> str:
        # Names are left out: they only fix the order of the slides, which the lists hold.
        parts = [[(self.files[n], y) for n, y in part.items()] for part in (self.train, self.val)]
        second = [self.unnormalised.get(name) for name in self.train if self.unnormalised]
        drawn = [self.tumour.get(name) for name in (*self.train, *self.val) if self.tumour]
        return content_key(len(self.classes), parts, second, drawn, list(self.others.values()))

    @cached_property
    def testing_key(self) -> str:
        return content_key([(self.files[name], name) for name in self.test])


@dataclass(frozen=True)
class Method:
    model: Component[Model]
    augmentation: Component[Augmentation]
    training: Training

    @cached_property
    def key(self) -> str:
        training = keyed(self.training, seeds=None)
        return content_key(VERSION, self.model.identity, self.augmentation.identity, training)

    def with_params(self, params: dict[str, Any]) -> Self:
        return replace(
            self,
            model=self.model.with_options(chosen("model", params)),
            augmentation=self.augmentation.with_options(chosen("augmentation", params)),
            training=replace(self.training, **chosen("training", params)),
        )


@dataclass(frozen=True)
class GanSpec:
    settings: Gan
    data: SplitData
    seed: int

    @cached_property
    def key(self) -> str:
        training = [(self.data.files[name], label) for name, label in self.data.train.items()]
        return content_key(gan.VERSION, self.settings, len(self.data.classes), training, self.seed)


@dataclass(frozen=True)
class RunSpec:
    method: Method
    data: SplitData
    seed: int
    weights_of: str | None = None
    """Train nothing, and test the model of this run: `data` is an external set."""
    failure: str | None = None
    """Train nothing, because the search found no settings that work."""
    gan: GanSpec | None = None
    keeps_tile_scores: bool = True
    """They are large, so only each split's first seed does. A heatmap computes the others'."""
    revisions: dict[str, object] = field(default_factory=dict)

    @cached_property
    def key(self) -> str:
        data = self.data.fitting_key, self.data.testing_key
        drawn_on = self.weights_of, self.gan and self.gan.key
        revisions = sorted(self.revisions.items())
        return content_key(self.method.key, data, self.seed, drawn_on, self.failure, *revisions)


@dataclass(frozen=True)
class SearchSpec:
    start: RunSpec
    space: Space
    objective: str
    prune: bool
    budget: int

    @property
    def minimise(self) -> bool:
        return lower_is_better(self.objective)

    @cached_property
    def key(self) -> str:
        """Without the budget, so that a larger one goes on from the trials there are."""
        ranges = {name: asdict(allowed) for name, allowed in self.space.items()}
        start = self.start.method.key, self.start.data.fitting_key, self.start.seed
        positive = self.start.data.positive if self.objective == "average_precision" else None
        revisions = sorted(self.start.revisions.items())
        return content_key(start, ranges, self.objective, positive, self.prune, *revisions)
