"""Expands a study into its feature sets and configurations, and finds every problem first."""

import os
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from milbench.augment import Augmentation
from milbench.cohort.cohort import Cohort, load_cohort
from milbench.cohort.splits import FromFile, Parts, make_splits
from milbench.components import Component
from milbench.errors import Problems, Refusal, count, some
from milbench.study.feature_sets import FeatureSet, survey
from milbench.study.loading import load_study
from milbench.study.schema import Entry, Study, Trained

MAX_RUNS = 200_000


@dataclass(frozen=True)
class Configuration:
    features: FeatureSet
    model: Entry[Trained]
    augmentation: Entry[Component[Augmentation]]
    splits: dict[str, Parts]

    @property
    def names(self) -> dict[str, str]:
        own = {"model": self.model.label, "augmentation": self.augmentation.label}
        return self.features.names | own

    @property
    def runs(self) -> int:
        return len(self.splits) * self.model.value.training.seeds


@dataclass(frozen=True)
class Plan:
    study: Study
    cohorts: dict[str, Cohort]
    splits: dict[str, dict[str, Parts]]
    feature_sets: list[FeatureSet]
    configurations: list[Configuration]
    notices: list[str]


def make_plan(path: Path) -> Plan:
    """Raises a Refusal that names all that is wrong with the study, its tables or its files."""
    problems = Problems()
    study = load_study(path, problems)
    plan = Plan(study, {}, {}, [], [], [])
    with problems.gather("output"):
        _check_output(study)
    for encoder in study.encoders:
        if not study.output.encoder(encoder.value.key).exists():
            with problems.gather(f"encoder {encoder.label}"):
                encoder.value.from_source()
    for name, dataset in study.datasets.items():
        with problems.gather(f"dataset {name}"):
            cohort = plan.cohorts[name] = load_cohort(dataset)
            plan.notices.extend(f"{name}: {notice}" for notice in cohort.notices)
            with problems.gather(f"dataset {name}"):
                plan.feature_sets.extend(survey(study, name, cohort))
            if study.splits is not None:
                plan.splits[name] = make_splits(study.splits, name, cohort, study.seed)
    _check_patience(plan, problems)
    problems.refuse_if_any()

    _add_configurations(plan)
    if not plan.configurations:
        raise Refusal(*plan.notices, "no model can work with these features and augmentations.")
    if (runs := sum(each.runs for each in plan.configurations)) > MAX_RUNS:
        raise Refusal(f"the study has {runs:,} runs, and the limit is {MAX_RUNS:,}. Divide it.")
    return plan


def _check_output(study: Study) -> None:
    output, root = study.output, study.output.root
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise Refusal(f"cannot write to {nearest}. Choose another `output`.")
    # The output's tables have ordinary names, such as slides.csv, that a user's own could share.
    taken = [path.name for path in (*output.tables, output.manifest) if path.exists()]
    if taken and not output.store.is_dir():
        raise Refusal(f"{root} holds {some(taken)}, which would be overwritten. Choose another.")
    inputs = [dataset.labels for dataset in study.datasets.values()]
    inputs += [study.splits.path] if isinstance(study.splits, FromFile) else []
    if both := [path for path in inputs if path.resolve() in output.tables]:
        raise Refusal(f"{both[0]} is an input, and would be overwritten. Copy it somewhere else.")


def _check_patience(plan: Plan, problems: Problems) -> None:
    splits = (parts for each in plan.splits.values() for parts in each.values())
    patient = [model.label for model in plan.study.models if model.value.training.patience]
    if patient and not all("val" in parts.values() for parts in splits):
        problems.add(
            f"`patience` (of {some(patient)}) needs a validation part. "
            "Set `splits: {validation: 0.2}`, or remove it."
        )


def _add_configurations(plan: Plan) -> None:
    study = plan.study
    for dataset, splits in plan.splits.items():
        used = {slide for parts in splits.values() for slide in parts}
        if unused := sorted(plan.cohorts[dataset].files.keys() - used):
            plan.notices.append(
                f"{dataset}: In no split: {count(len(unused), 'slide')} ({some(unused, 5)})."
            )
    left_out = defaultdict(list)
    for features, model, augmentation in product(
        plan.feature_sets, study.models, study.augmentations
    ):
        configuration = Configuration(features, model, augmentation, plan.splits[features.dataset])
        if reason := _obstacle(configuration):
            left_out[reason].append(
                f"{model.label} with {augmentation.label} on {features.dataset}"
            )
        else:
            plan.configurations.append(configuration)
    for reason, names in left_out.items():
        plan.notices.append(f"Left out, because {reason}: {some(dict.fromkeys(names))}.")


def _obstacle(configuration: Configuration) -> str | None:
    model = configuration.model.value.component.type
    augmentation = configuration.augmentation.value.type
    if "coordinates" in model.needs | augmentation.needs and not configuration.features.has_coords:
        return "tile coordinates are needed and the features have none"
    if lost := sorted(model.needs & augmentation.destroys):
        return f"the model needs the tiles' {' and '.join(lost)}, which the augmentation destroys"
    return None
