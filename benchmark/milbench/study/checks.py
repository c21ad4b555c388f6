"""Checks of a study that span its sections."""

import os
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import torch

from milbench.analysis.decision import Decision
from milbench.cohort.dataset import Dataset
from milbench.cohort.splits import FromFile
from milbench.components import Component
from milbench.errors import Problems, Refusal, describe, some, suggest
from milbench.search_space import Space
from milbench.storage.ownership import refuse_foreign, stored_manifest
from milbench.study.prepared import Prepared
from milbench.study.schema import Study, Trained
from milbench.training.classification import BY_PATIENT, OTHER, metric_names

USUAL_WIDTH = 512  # stands in for an encoder's, which is not known before it runs


def check_writable(root: Path) -> None:
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise Refusal(f"cannot write to {nearest}. Choose another folder.")


def check_output(study: Study) -> None:
    output, root = study.output, study.output.root
    check_writable(root)
    journal = [output.optuna_journal] if study.search.has_ranges else []
    database = [] if study.mlflow.uri else [output.database]
    refuse_foreign(output, *output.tables, output.manifest, *journal, *database)
    if stored_manifest(output).get("exported"):
        raise Refusal(f"{root} is an exported model, which would be overwritten. Choose another.")
    datasets = [each for each in study.datasets.values() if isinstance(each, Dataset)]
    inputs = [table for each in datasets for table in each.tables]
    inputs += [each.path for each in study.schemes.values() if isinstance(each, FromFile)]
    for folder in (each.slides or each.features for each in datasets):
        if folder and folder.resolve() == root / "features":
            raise Refusal(f"{folder} is an input, and milbench writes there. Choose another.")
    for path in inputs:
        if path.resolve() in output.tables:
            raise Refusal(f"{path} is an input, and would be overwritten. Copy it somewhere else.")


def check_validation(study: Study, datasets: dict[str, Prepared], problems: Problems) -> None:
    trained = [each for each in datasets.values() if not (each.external_for or each.other_for)]
    splits = [(each, parts) for each in trained for parts in each.splits.values()]
    fitted = {
        f"`{option}` (of {model.label})": None
        for model in study.models
        for option in model.value.decision.fitted
    }
    if all("val" in parts.values() for _, parts in splits):
        for dataset, parts in splits if fitted else ():
            seen = {dataset.labels[slide] for slide, part in parts.items() if part == "val"}
            if lost := [name for at, name in enumerate(dataset.classes) if at not in seen]:
                problems.add(f"{next(iter(fitted))} needs validation slides of {some(lost)}.")
        return
    remedy = "needs a validation part. Set `splits: {validation: 0.2}`, or remove it."
    if patient := [model.label for model in study.models if model.value.training.patience]:
        problems.add(f"`patience` (of {some(patient)}) {remedy}")
    if fitted:
        problems.add(f"{some(fitted)} {remedy}")
    if any(d.cohort.hidden and "val" not in parts.values() for d, parts in splits):
        problems.add(f"`hidden`, whose rules get their limits there, {remedy}")
    if study.search.has_ranges:
        problems.add(f"`search` {remedy}")


def check_decisions(study: Study, datasets: dict[str, Prepared], problems: Problems) -> None:
    hides = any(dataset.cohort.hidden for dataset in datasets.values())
    for model in study.models:
        training, decision = model.value.training, model.value.decision
        members = min(training.members, decision.keep_best or training.members)
        faults = {
            f"`other: {decision.other}` needs at least two members.": (
                decision.other in ("variance", "both") and members < 2
            ),
            "`other: trained` needs `other_from`.": (
                decision.other == "trained" and not training.other_from
            ),
            "`other_from` needs `other: trained`, or hidden classes to be tested on.": (
                training.other_from and decision.other != "trained" and not hides
            ),
        }
        classes = max((len(d.classes) for d in datasets.values() if not d.other_for), default=2)
        sums_to_one = training.head == "softmax" and not training.other_from
        faults[f"a top score is never below 1/{classes} unless you set `head: sigmoid`."] = (
            sums_to_one and (decision.min_top_score or 1) <= 1 / classes
        )
        for fault in (fault for fault, found in faults.items() if found):
            problems.add(f"model {model.label}: {fault}")
    _check_effects(study, hides, problems)
    answers_other = hides or any(model.value.decision.other != "none" for model in study.models)
    for name, dataset in datasets.items():
        clash = OTHER.casefold() in map(str.casefold, dataset.classes)
        if clash and answers_other and not dataset.other_for:
            problems.add(
                f"dataset {name}: a class is named {OTHER}, like the answer "
                "for none of the classes. "
                "List it under `hidden`, or rename it with `label_map`."
            )


def _check_effects(study: Study, hides: bool, problems: Problems) -> None:
    """The `decision` section is shared, so an option need only matter to one model that has it."""
    needs: dict[str, tuple[str, Callable[[Trained], bool]]] = {
        "combine": ("at least three members", lambda m: m.training.members > 2),
        "keep_best": (
            "more members than that",
            lambda m: m.training.members > (m.decision.keep_best or 0),
        ),
        "other_quantile": (
            "a rule that it limits",
            lambda m: hides or "other" in m.decision.fitted,
        ),
        "min_top_score": ("`other: top_score`", lambda m: hides or m.decision.other == "top_score"),
    }
    for option, (need, matters) in needs.items():
        default = getattr(Decision(), option)
        own = [m.value for m in study.models if getattr(m.value.decision, option) != default]
        if own and not any(map(matters, own)):
            problems.add(f"`{option}` has no effect without {need}.")


def check_analysis(study: Study, datasets: dict[str, Prepared], problems: Problems) -> None:
    metric = study.analysis.metric
    answers_other = any(model.value.decision.other != "none" for model in study.models)
    for name, dataset in datasets.items():
        if dataset.other_for:
            continue
        cohort = dataset.cohort
        valid = metric_names(
            dataset.classes, with_other=bool(dataset.cohort.hidden) or answers_other
        )
        if metric.removeprefix(BY_PATIENT) not in valid:
            problems.add(
                f"analysis.metric: {name} has no metric '{metric}'. {suggest(metric, valid)}"
            )
        pairs = cohort.slides.select("patient_id", "label").unique()
        if metric.startswith(BY_PATIENT) and pairs["patient_id"].is_duplicated().any():
            problems.add(f"analysis.metric: patients of {name} have several labels. Count slides.")
    for axis, label in study.analysis.baselines.items():
        labels = [entry.label for entry in getattr(study, f"{axis}s")]
        if label not in labels:
            hint = suggest(label, labels) if labels else "The study has none to choose from."
            problems.add(f"analysis.baseline_{axis}: no {axis} goes by '{label}'. {hint}")


def check_stains(study: Study, datasets: dict[str, Prepared], problems: Problems) -> None:
    labels = [stain.label for stain in study.stains]
    for name, dataset in datasets.items():
        for label in (label for label in dataset.stains or [] if label not in labels):
            problems.add(f"dataset {name}: no stain goes by '{label}'. {suggest(label, labels)}")
    ready_made = datasets and all(dataset.ready_made for dataset in datasets.values())
    if ready_made and any(stain.value for stain in study.stains):
        problems.add("stains: ready-made features cannot be normalised. Give slides, or remove it.")


def check_methods(study: Study, datasets: dict[str, Prepared], problems: Problems) -> None:
    """Build each model, and each end of each search range, before hours go into embedding."""

    def attempt(
        where: str, component: Component[Any], space: Space, home: str, *shape: int
    ) -> None:
        changes = [
            {name.partition(".")[2]: value}
            for name, allowed in space.items()
            if name.startswith(f"{home}.") and allowed.choices is None
            for value in (allowed.low, allowed.high)
        ]
        # Choices are left to the search, where one may need another's value.
        alone = all(allowed.choices is None for allowed in space.values())
        for change in [{}, *(changes if alone else [])]:
            try:
                with torch.random.fork_rng(devices=[]):
                    component.with_options(change).build(*shape)
            except Exception as error:  # noqa: BLE001 - a user's class can raise anything
                problems.add(f"{where}: {describe(error)}")

    own = [each for each in datasets.values() if not each.other_for]
    shapes = {(each.width or USUAL_WIDTH, len(each.classes)) for each in own}
    for model, (width, classes) in product(study.models, sorted(shapes)):
        shape = width, classes + bool(model.value.training.other_from)
        space = study.search.models.get(model.label, {})
        attempt(f"model {model.label}", model.value.component, space, "model", *shape)
    for entry in study.augmentations:
        space = study.search.augmentations.get(entry.label, {})
        attempt(f"search.augmentations.{entry.label}", entry.value, space, "augmentation")
