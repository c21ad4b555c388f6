"""Reads a study file."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from milbench.cohort.dataset import Dataset
from milbench.cohort.splits import SCHEMES, Scheme
from milbench.cohort.variants import Variant
from milbench.errors import Problems, Refusal, suggest
from milbench.options import declared_options
from milbench.slides.tiling import Tiling
from milbench.storage import Digests, OutputFolder
from milbench.study import entries
from milbench.study.reading import Reader
from milbench.study.schema import Focus, Heading, Resources, Study, Tracking
from milbench.study.search import read_search
from milbench.training.settings import Training

DEFAULT_ENCODER = "resnet18.tv_in1k"
MAX_BYTES = 2**20
SECTIONS = (
    *("datasets", "tiling", "stains", "encoders", "models", "augmentations", "splits", "training"),
    *("search", "analysis", "mlflow", "resources"),
)


def load_study(path: Path, problems: Problems) -> Study:
    """The study, less any part that has a problem. Those are added to `problems`."""
    given = _read_yaml(path)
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

    tiling = reader.section(Tiling, given.get("tiling"), "tiling") or Tiling()
    datasets, tilings = _read_datasets(reader, given.get("datasets"), tiling)
    training = reader.section(Training, given.get("training"), "training") or Training()
    has_slides = any(isinstance(each, Dataset) and each.slides for each in datasets.values())
    named_encoders = given.get("encoders") or DEFAULT_ENCODER
    encoders = entries.read_encoders(reader, named_encoders, digests) if has_slides else []
    models = entries.read_models(reader, given["models"], training) if given.get("models") else []
    augmentations = entries.read_augmentations(reader, given.get("augmentations") or "none")
    search = read_search(
        reader,
        given.get("search"),
        {model.label: model.value.component.type for model in models},
        {augmentation.label: augmentation.value.type for augmentation in augmentations},
    )
    return Study(
        name=name,
        output=output,
        digests=digests,
        seed=heading.seed,
        datasets=datasets,
        tiling=tiling,
        tilings=tilings,
        stains=entries.read_stains(reader, given.get("stains") or "none"),
        encoders=encoders,
        models=models,
        augmentations=augmentations,
        search=search,
        analysis=reader.section(Focus, given.get("analysis"), "analysis") or Focus(),
        splits=_read_scheme(reader, given.get("splits")),
        mlflow=reader.section(Tracking, given.get("mlflow"), "mlflow") or Tracking(),
        resources=reader.section(Resources, given.get("resources"), "resources") or Resources(),
    )


def _read_datasets(
    reader: Reader, given: object, tiling: Tiling
) -> tuple[dict[str, Dataset | Variant], dict[str, Tiling]]:
    datasets: dict[str, Dataset | Variant] = {}
    tilings: dict[str, Tiling] = {}
    for name, entry in reader.mapping(given, "datasets").items():
        where = f"datasets.{name}"
        if isinstance(entry, dict) and "of" in entry:
            if variant := reader.section(Variant, entry, where):
                datasets[name] = variant
        elif dataset := reader.section(Dataset, entry, where):
            datasets[name] = dataset
    own = {name: each for name, each in datasets.items() if isinstance(each, Dataset)}
    for name in sorted(own, key=lambda key: bool(own[key].external_for)):
        source = own[name].external_for
        for other in reversed(datasets):  # a variant is tiled like its first parent, above it
            if other == source and isinstance(parent := datasets[other], Variant):
                source = parent.parents[0]
        where = f"datasets.{name}.tiling"
        merged = asdict(tilings.get(source or "", tiling)) | reader.mapping(own[name].tiling, where)
        tilings[name] = reader.section(Tiling, merged, where) or tiling
    return datasets, tilings


def _read_scheme(reader: Reader, given: object) -> Scheme | None:
    options = reader.mapping(given, "splits")
    name = str(options.pop("scheme", "kfold"))
    if name not in SCHEMES:
        reader.problems.add(f"splits.scheme: unknown scheme '{name}'. {suggest(name, SCHEMES)}")
        return None
    return reader.section(SCHEMES[name], options, f"splits ({name})")


def _read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Refusal(f"the study file {path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"{path.name} is larger than 1 MiB, which no study file is.")
    try:
        given = YAML(typ="safe", pure=True).load(path)
    except (YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or " ".join(str(error).split())
        raise Refusal(
            f"{path.name}{place}: {cause}. A study file is YAML in UTF-8, indented with spaces."
        ) from error
    if not isinstance(given, dict):
        raise Refusal(f"{path.name} must hold `key: value` pairs, with `datasets` and `models`.")
    return {str(key): value for key, value in given.items()}
