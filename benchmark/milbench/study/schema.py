"""A study, once its file has been read and checked."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from milbench.analysis.decision import Decision
from milbench.augment import Augmentation
from milbench.cohort.dataset import Dataset
from milbench.cohort.splits import Scheme
from milbench.cohort.variants import Variant
from milbench.components import Component
from milbench.features.weights import EncoderSpec
from milbench.models import Model
from milbench.options import Option
from milbench.resources import Resources
from milbench.slides.stain import Stain
from milbench.slides.tiling import Tiling
from milbench.storage import Digests, OutputFolder, keyed
from milbench.study.search import Search
from milbench.training.settings import Training


@dataclass(frozen=True, kw_only=True)
class Heading:
    name: Annotated[str | None, Option("by default the study file's name")] = None
    output: Annotated[Path | None, Option("by default runs/<name>, beside the study file")] = None
    seed: Annotated[int, Option("the source of all splits and random draws", ge=0)] = 0


@dataclass(frozen=True, kw_only=True)
class Focus:
    metric: Annotated[str, Option("the primary metric; `patient_` before it counts patients")] = (
        "auc"
    )
    baseline_model: Annotated[str | None, Option("by default probe, mean, or the first")] = None
    baseline_encoder: Annotated[str | None, Option("by default the first")] = None
    baseline_augmentation: Annotated[str | None, Option("by default none, or else the first")] = (
        None
    )
    baseline_stain: Annotated[str | None, Option("by default none, or else the first")] = None
    margin: Annotated[
        float | None, Option("methods are equivalent if the metric differs by less", gt=0)
    ] = None
    distances: Annotated[bool, Option("show the cosine distances between tiles")] = False
    map: Annotated[
        Literal["pca", "tsne"], Option("how the slides' mean features are laid out in a plane")
    ] = "pca"

    @property
    def baselines(self) -> dict[str, str]:
        named = {k.removeprefix("baseline_"): v for k, v in vars(self).items() if "baseline" in k}
        return {axis: label for axis, label in named.items() if label is not None}


@dataclass(frozen=True, kw_only=True)
class Tracking:
    uri: Annotated[str | None, Option("a tracking URI; by default mlflow.db in the output")] = None
    experiment: Annotated[str | None, Option("by default the study's name")] = None


@dataclass(frozen=True)
class Trained:
    """A model, and how it is trained."""

    component: Component[Model]
    training: Training
    decision: Decision

    @property
    def identity(self) -> list[object]:
        return [self.component.identity, keyed(self.training, seeds=None), self.decision]


@dataclass(frozen=True)
class Entry[T]:
    """An item of `models`, `augmentations` or `encoders`, under the name that tables show."""

    label: str
    value: T
    key: str = ""


@dataclass(frozen=True)
class Tilings:
    usual: Tiling
    datasets: dict[str, Tiling]
    types: dict[str, dict[str, Tiling]]
    """By dataset, then by type of slide."""


@dataclass(frozen=True, kw_only=True)
class Study:
    name: str
    output: OutputFolder
    digests: Digests
    seed: int
    datasets: dict[str, Dataset | Variant]
    tiled: Tilings
    """Those of the first encoder."""
    encoder_tilings: dict[str, Tilings]
    """By the encoder's label. They differ where the study leaves size or resolution to presets."""
    stains: list[Entry[Stain | None]]
    encoders: list[Entry[EncoderSpec]]
    models: list[Entry[Trained]]
    augmentations: list[Entry[Component[Augmentation]]]
    splits: Scheme | None
    """None only in a study that is about to be refused."""
    schemes: dict[str, Scheme | None]
    """Each dataset's own, or else `splits`."""
    search: Search
    analysis: Focus
    mlflow: Tracking
    resources: Resources

    def states_validation(self, dataset: str) -> bool:
        """A variant's splits are its first parent's, and a union's the study's."""
        own = self.datasets[dataset]
        if isinstance(own, Variant) and len(own.parents) == 1:
            return self.states_validation(own.parents[0])
        return (scheme := self.schemes[dataset]) is not None and scheme.validation is not None

    @property
    def tilings(self) -> dict[str, Tiling]:
        return self.tiled.datasets

    @property
    def type_tilings(self) -> dict[str, dict[str, Tiling]]:
        return self.tiled.types
