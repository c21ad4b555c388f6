"""`manifest.json`: which of the store's files make up the study in its present form."""

import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from milbench.errors import Refusal, describe
from milbench.search_space import Range
from milbench.storage import OutputFolder, write_text

FORMAT = 1


@dataclass(frozen=True)
class DatasetEntry:
    classes: list[str]
    positive: int | None
    slides: dict[str, tuple[str, int, str | None]]
    """Each slide's patient, label and site."""
    splits: dict[str, dict[str, str]]
    external_for: str | None
    subset_of: str | None


@dataclass(frozen=True)
class DistancesEntry:
    names: dict[str, str]
    file: str


@dataclass(frozen=True)
class RunEntry:
    run_id: str
    key: str
    """Names the run's folder. Unlike `run_id` it does not depend on the test labels."""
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


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    name: str
    experiment: str
    tracking_server: str | None
    """Where results went instead of `mlflow.db`, without any password."""
    datasets: dict[str, DatasetEntry]
    slides: list[dict[str, Any]]
    configurations: list[ConfigurationEntry]
    distances: list[DistancesEntry]
    primary: str
    baselines: dict[str, str]
    search_objective: str
    search_budget: int
    notices: list[str]
    settings: dict[str, str]
    versions: dict[str, str]


_JSON = TypeAdapter(Manifest)


def write_manifest(output: OutputFolder, manifest: Manifest) -> bool:
    """Returns whether it differs from the one that was there."""
    text = _JSON.dump_json(manifest)
    if changed := not output.manifest.is_file() or output.manifest.read_bytes() != text:
        write_text(output.manifest, text.decode())
    return changed


def read_manifest(output: OutputFolder) -> Manifest:
    if not output.manifest.is_file():
        raise Refusal(
            f"{output.root} is not a study's output folder: it has no {output.manifest.name}. "
            "Give the folder that `milbench run` wrote."
        )
    try:
        stored = json.loads(output.manifest.read_bytes())
        if stored["format"] > FORMAT:
            raise Refusal(f"a later milbench wrote {output.root}. Upgrade milbench to open it.")
        return _JSON.validate_python(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(
            f"{output.manifest} is damaged ({describe(error)}). Run the study again to restore it."
        ) from error


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
