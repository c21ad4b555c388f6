"""Reads a study file."""

import re
from dataclasses import asdict
from math import prod
from pathlib import Path
from typing import Any

from milbench.analysis.decision import Decision
from milbench.cohort.dataset import Dataset
from milbench.cohort.splits import SCHEMES, Scheme
from milbench.cohort.variants import Variant
from milbench.cohort.yaml_files import read_yaml
from milbench.errors import Problems, Refusal, suggest
from milbench.options import declared_options
from milbench.slides.tiling import Tiling
from milbench.storage import Digests, OutputFolder
from milbench.study import entries
from milbench.study.reading import Reader
from milbench.study.schema import Focus, Heading, Resources, Study, Tilings, Tracking
from milbench.study.search import SearchSettings, read_search
from milbench.training.settings import Training

DEFAULT_ENCODER = "resnet18.tv_in1k"
DEFAULT_SCHEME = "kfold"
MAX_ENTRIES = 1000
MAX_CONFIGURATIONS = 200_000
AXES = ("datasets", "stains", "encoders", "models", "augmentations")
SETTINGS: dict[str, type] = {
    "tiling": Tiling,
    "training": Training,
    "decision": Decision,
    "search": SearchSettings,
    "analysis": Focus,
    "mlflow": Tracking,
    "resources": Resources,
}
ON_MODELS = (Training, Decision)
"""The settings that a model's entry may override."""
SECTIONS = (*AXES, "splits", *SETTINGS)


def load_study(path: Path, problems: Problems) -> Study:
    """The study, less any part that has a problem. Those are added to `problems`."""
    if not path.is_file():
        cause = "is a folder. Name a YAML file" if path.is_dir() else "does not exist"
        raise Refusal(f"the study file {path} {cause}.")
    given = read_yaml(path)
    _check_size(given, path.name)
    reader = Reader(path.absolute().parent, problems)
    reader.known_keys(given, [*declared_options(Heading), *SECTIONS], path.name)
    for required in ("datasets", "models"):
        if not given.get(required):
            problems.add(f"{path.name}: '{required}' is required, with at least one entry.")

    heading = Heading(**reader.options(Heading, given, ""))
    name = heading.name or path.stem
    folder_name = re.sub(r"[^\w-]+", "-", name)
    output = OutputFolder((heading.output or reader.folder / "runs" / folder_name).resolve())
    digests = Digests(output, reader.folder)

    datasets = _read_datasets(reader, given.get("datasets"))
    tilings = _read_tilings(reader, datasets, given.get("tiling"), {})
    training = reader.section(Training, given.get("training"), "training") or Training()
    has_slides = any(isinstance(each, Dataset) and each.slides for each in datasets.values())
    named_encoders = given.get("encoders") or DEFAULT_ENCODER
    encoders = entries.read_encoders(reader, named_encoders, digests) if has_slides else []
    repeater = Reader(reader.folder, Problems())  # any problem has just been reported
    encoder_tilings = {
        each.label: _read_tilings(repeater, datasets, given.get("tiling"), each.value.tiling)
        for each in encoders
    }
    models = (
        entries.read_models(reader, given["models"], training, given.get("decision"))
        if given.get("models")
        else []
    )
    augmentations = entries.read_augmentations(reader, given.get("augmentations") or "none")
    search = read_search(
        reader,
        given.get("search"),
        {model.label: model.value.component.type for model in models},
        {augmentation.label: augmentation.value.type for augmentation in augmentations},
    )
    splits = _read_scheme(reader, given.get("splits"), "splits")
    schemes = dict.fromkeys(datasets, splits) | {
        name: _read_scheme(reader, each.splits, f"datasets.{name}.splits")
        for name, each in datasets.items()
        if isinstance(each, Dataset) and each.splits is not None
    }
    return Study(
        name=name,
        output=output,
        digests=digests,
        seed=heading.seed,
        datasets=datasets,
        tiled=next(iter(encoder_tilings.values()), tilings),
        encoder_tilings=encoder_tilings,
        stains=entries.read_stains(reader, given.get("stains") or "none"),
        encoders=encoders,
        models=models,
        augmentations=augmentations,
        search=search,
        analysis=reader.section(Focus, given.get("analysis"), "analysis") or Focus(),
        splits=splits,
        schemes=schemes,
        mlflow=reader.section(Tracking, given.get("mlflow"), "mlflow") or Tracking(),
        resources=reader.section(Resources, given.get("resources"), "resources") or Resources(),
    )


def _check_size(given: dict[str, Any], name: str) -> None:
    """Before any entry is resolved, which may mean reading its weights."""
    sizes = {axis: len(given[axis]) for axis in AXES if isinstance(given.get(axis), list | dict)}
    if max(sizes.values(), default=0) > MAX_ENTRIES or prod(sizes.values()) > MAX_CONFIGURATIONS:
        found = " × ".join(f"{size:,} {axis}" for axis, size in sizes.items())
        raise Refusal(
            f"{name} has {found}. The limits are {MAX_ENTRIES:,} of each, and "
            f"{MAX_CONFIGURATIONS:,} combinations. Divide it."
        )


def _read_datasets(reader: Reader, given: object) -> dict[str, Dataset | Variant]:
    datasets: dict[str, Dataset | Variant] = {}
    named = reader.mapping(given, "datasets")
    if isinstance(named.get("labels"), str):
        reader.problems.add("datasets: each needs a name, as in `datasets: {lung: {labels: ...}}`.")
        return datasets
    for name, entry in named.items():
        where = f"datasets.{name}"
        if isinstance(entry, dict) and "of" in entry:
            if variant := reader.section(Variant, entry, where):
                datasets[name] = variant
        elif dataset := reader.section(Dataset, entry, where):
            datasets[name] = dataset
    return datasets


def _read_tilings(
    reader: Reader, datasets: dict[str, Dataset | Variant], stated: object, preset: dict[str, Any]
) -> Tilings:
    """A type's settings outrank its dataset's, those the study's, and those the preset's."""

    def changed(base: Tiling, given: object, place: str = "") -> Tiling:
        where = f"datasets.{place}.tiling" if place else "tiling"
        return reader.section(Tiling, asdict(base) | reader.mapping(given, where), where) or base

    usual = changed(Tiling(**preset), stated)
    tilings: dict[str, Tiling] = {}
    by_type: dict[str, dict[str, Tiling]] = {}
    own = {name: each for name, each in datasets.items() if isinstance(each, Dataset)}
    for name in sorted(own, key=lambda key: bool(own[key].serves)):
        source = own[name].serves
        for other in reversed(datasets):  # a variant is tiled like its first parent, above it
            if other == source and isinstance(parent := datasets[other], Variant):
                source = parent.parents[0]
        tilings[name] = changed(tilings.get(source or "", usual), own[name].tiling, name)
        by_type[name] = {
            kind: changed(tilings[name], settings.tiling, f"{name}.types.{kind}")
            for kind, settings in (own[name].types or {}).items()
        }
    return Tilings(usual, tilings, by_type)


def _read_scheme(reader: Reader, given: object, where: str) -> Scheme | None:
    options = reader.mapping(given, where)
    name = str(options.pop("scheme", DEFAULT_SCHEME))
    if name not in SCHEMES:
        reader.problems.add(f"{where}.scheme: unknown scheme '{name}'. {suggest(name, SCHEMES)}")
        return None
    return reader.section(SCHEMES[name], options, f"{where} ({name})")
