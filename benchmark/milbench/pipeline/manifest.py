"""`manifest.json`: which of the store's files make up the study in its present form."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from pydantic import TypeAdapter

from milbench import first_release
from milbench.analysis.decision import Decision
from milbench.errors import Refusal, describe
from milbench.features.slide_types import TypeClassifier
from milbench.resources import Device
from milbench.search_space import Range
from milbench.storage import OutputFolder, write_text
from milbench.training.classification import OTHER

FORMAT = 2


@dataclass(frozen=True)
class ClassCard:
    reference: str
    """A built-in's name, or `module:Class`."""
    options: dict[str, Any]
    source: str | None
    """The digest of a user's own class."""


@dataclass(frozen=True)
class EncoderCard:
    name: str
    key: str
    network: ClassCard
    shortcuts: dict[str, Any]


@dataclass(frozen=True)
class Fitted:
    """What one split's features were made with."""

    encoder_key: str | None
    reference: list[list[float]] | None
    encoder_name: str | None
    made_by: list[str]


@dataclass(frozen=True)
class DatasetEntry:
    classes: list[str]
    positive: int | None
    slides: dict[str, tuple[str, int, str | None]]
    """Each slide's patient, label and site. The label after the last class is Other."""
    splits: dict[str, dict[str, str]]
    external_for: str | None
    subset_of: str | None
    patient_bags: bool = False
    max_tiles: int | None = None
    types: dict[str, str] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    intake: dict[str, Any] | None = None
    type_classifier: tuple[EncoderCard, TypeClassifier] | None = None
    others: list[str] = field(default_factory=list)
    """The datasets that show it what Other is."""
    encoder_intakes: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """What replaces `intake` for an encoder with tiles of its own."""
    subgroups: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """By column of the label table, and then by group, its slides."""

    @property
    def names(self) -> list[str]:
        """Of each label."""
        return [*self.classes, OTHER]

    @cached_property
    def has_other(self) -> bool:
        return any(label == len(self.classes) for _, label, _ in self.slides.values())

    def without_patients(self) -> Self:
        return replace(self, slides={}, splits={}, types={}, subgroups={})

    def bag_of(self, slide: str) -> str:
        return self.slides[slide][0] if self.patient_bags else slide

    def case(self, bag: str) -> tuple[str, int]:
        """A bag's patient and label."""
        return self._cases[bag]

    @cached_property
    def _cases(self) -> dict[str, tuple[str, int]]:
        return {self.bag_of(slide): own[:2] for slide, own in self.slides.items()}


@dataclass(frozen=True)
class FileEntry:
    names: dict[str, str]
    file: str


@dataclass(frozen=True)
class RunEntry:
    run_id: str
    key: str
    """Names the run's folder. Unlike `run_id` it does not depend on the test labels."""
    trained: str
    """The key of the run that has the weights: another one, in a test on an external set."""
    split: str
    seed: int
    n_train: int
    n_val: int
    n_test: int
    chosen: dict[str, Any]
    search: str | None
    """The key of the search that chose its settings."""


@dataclass(frozen=True)
class ConfigurationEntry:
    names: dict[str, str]
    settings: dict[str, str]
    runs: list[RunEntry]
    space: dict[str, Range]
    gans: dict[str, str]
    """The key of each split's GAN."""
    versions: list[tuple[str, int, float]]
    """Where classes are balanced: each one's name, training slides, and versions of a slide."""
    model: ClassCard
    training: dict[str, Any]
    decision: Decision
    encoder: EncoderCard | None
    stain: str | None
    fitted: dict[str, Fitted]
    augmentations: list[str] | None = None
    """The augmentation's own name, whatever its alias, and then those of a chain's steps."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    exported: bool = False
    """Whether the folder holds just one model."""
    name: str
    seed: int
    experiment: str
    tracking_server: str | None
    """Where results went instead of `mlflow.db`, without any password."""
    datasets: dict[str, DatasetEntry]
    slides: list[dict[str, Any]]
    configurations: list[ConfigurationEntry]
    distances: list[FileEntry]
    maps: list[FileEntry]
    primary: str
    baselines: dict[str, str]
    margin: float | None = None
    search_objective: str
    search_budget: int
    notices: list[str]
    settings: dict[str, str]
    versions: dict[str, str]
    device: Device = "auto"
    """The default for predictions."""


_JSON = TypeAdapter(Manifest)


def is_stored(output: OutputFolder, manifest: Manifest) -> bool:
    return output.manifest.is_file() and output.manifest.read_bytes() == _JSON.dump_json(manifest)


def write_manifest(output: OutputFolder, manifest: Manifest) -> None:
    write_text(output.manifest, _JSON.dump_json(manifest).decode())


def read_manifest(output: OutputFolder, exported_too: bool = False) -> Manifest:
    if not output.manifest.is_file():
        raise Refusal(
            f"{output.root} is not a study's output folder: it has no {output.manifest.name}. "
            "Give the folder that `milbench run` wrote."
        )
    if (
        output.root.parent == OutputFolder(output.root.parent.parent).earlier
        and not output.store.exists()
    ):
        raise Refusal(f"{output.root} was set aside. Run that study again, which trains nothing.")
    try:
        stored = json.loads(output.manifest.read_bytes())
        if stored["format"] > FORMAT:
            raise Refusal(f"a later milbench wrote {output.root}. Upgrade milbench to open it.")
        if stored["exported"] and not exported_too:
            raise Refusal(f"{output.root} is an exported model. Give the study's output folder.")
        return _JSON.validate_python(_upgraded(stored))
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(
            f"{output.manifest} is damaged ({describe(error)}). Run the study again to restore it."
        ) from error


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 names a built-in by the module that it lay in."""
    if stored["format"] == 1:
        names = {label: name for name, label in first_release.LABELS.items()}
        encoders = [each["encoder"] for each in stored["configurations"]]
        encoders += [(each["type_classifier"] or [None])[0] for each in stored["datasets"].values()]
        cards = [each["model"] for each in stored["configurations"]]
        for card in (*cards, *(each["network"] for each in encoders if each)):
            if card["source"] is None:
                card["reference"] = names.get(card["reference"], card["reference"])
    return stored | {"format": FORMAT}


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
