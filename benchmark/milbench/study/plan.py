"""Expands a study into its feature sets and configurations, and finds every problem first."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from milbench.analysis.results import TUNED
from milbench.analysis.sites import site_by_label, site_warning
from milbench.augment import Augmentation
from milbench.cohort.cohort import Cohort, load_cohort
from milbench.cohort.splits import Parts, make_splits
from milbench.components import Component
from milbench.errors import Problems, Refusal, count, some, suggest
from milbench.study import checks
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
    trained_on: FeatureSet | None = None
    """Set for an external test set."""
    tuned: bool = False

    @property
    def names(self) -> dict[str, str]:
        own = {
            "model": self.model.label + TUNED * self.tuned,
            "augmentation": self.augmentation.label,
        }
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
        checks.check_output(study)
    for encoder in study.encoders:
        if not study.output.encoder(encoder.value.key).exists():
            with problems.gather(f"encoder {encoder.label}"):
                encoder.value.from_source()
    for name in sorted(study.datasets, key=lambda key: bool(study.datasets[key].external_for)):
        with problems.gather(f"dataset {name}"):
            _add_dataset(plan, name, problems)
    own_splits = [
        each for name, each in plan.splits.items() if not study.datasets[name].external_for
    ]
    checks.check_validation(
        study, [parts for each in own_splits for parts in each.values()], problems
    )
    checks.check_analysis(study, plan.cohorts, problems)
    problems.refuse_if_any()

    _add_configurations(plan)
    if not plan.configurations:
        raise Refusal(*plan.notices, "no model can work with these features and augmentations.")
    if (runs := sum(each.runs for each in plan.configurations)) > MAX_RUNS:
        raise Refusal(f"the study has {runs:,} runs, and the limit is {MAX_RUNS:,}. Divide it.")
    return plan


def _add_dataset(plan: Plan, name: str, problems: Problems) -> None:
    study, source = plan.study, plan.study.datasets[name].external_for
    if source is not None:
        trainable = [key for key, each in study.datasets.items() if each.external_for is None]
        if source not in trainable:
            raise Refusal(
                "`external_for` must name a dataset that is trained on. "
                f"{suggest(source, trainable)}"
            )
        if source not in plan.splits:
            return  # it has been refused already
    cohort = plan.cohorts[name] = load_cohort(study.datasets[name], plan.cohorts.get(source or ""))
    warning = site_warning(site_by_label(cohort.named(), cohort.classes))
    plan.notices.extend(f"{name}: {notice}" for notice in filter(None, [*cohort.notices, warning]))
    with problems.gather(f"dataset {name}"):
        plan.feature_sets.extend(survey(study, name, cohort))
    if source is not None:
        plan.splits[name] = dict.fromkeys(plan.splits[source], dict.fromkeys(cohort.files, "test"))
    elif study.splits is not None:
        plan.splits[name] = make_splits(study.splits, name, cohort, study.seed)


def _trained_on(plan: Plan, features: FeatureSet) -> FeatureSet | None:
    """For an external set, the feature set whose models it tests."""
    if (source := plan.study.datasets[features.dataset].external_for) is None:
        return None
    for candidate in plan.feature_sets:
        alike = candidate.encoder is features.encoder and candidate.width == features.width
        if candidate.dataset == source and alike:
            return candidate
    raise Refusal(
        f"dataset {features.dataset}: it must come in the same form as {source}: both as slides, "
        "or both as features of one encoder."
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
        splits = plan.splits[features.dataset]
        configuration = Configuration(
            features, model, augmentation, splits, _trained_on(plan, features)
        )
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
