"""Expands a study into its feature sets and configurations, and finds every problem first."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from milbench.analysis.results import TUNED
from milbench.augment import Augmentation
from milbench.components import Component
from milbench.errors import Problems, Refusal, some
from milbench.features.weights import EncoderSpec
from milbench.slides.stain import Stain
from milbench.slides.tiling import Recipe
from milbench.study import checks
from milbench.study.datasets import Prepared, prepare_datasets
from milbench.study.feature_sets import FeatureSet
from milbench.study.inventory import Inventory, Source
from milbench.study.loading import load_study
from milbench.study.pretraining import pretraining_slides
from milbench.study.schema import Entry, Study, Trained

MAX_RUNS = 200_000


@dataclass(frozen=True)
class Configuration:
    by_split: dict[str, FeatureSet]
    """Usually the same feature set for every split."""
    model: Entry[Trained]
    augmentation: Entry[Component[Augmentation]]
    tuned: bool = False

    @property
    def features(self) -> FeatureSet:
        """The first split's, for all that they have in common."""
        return next(iter(self.by_split.values()))

    @property
    def names(self) -> dict[str, str]:
        model = self.model.label + TUNED * self.tuned
        return self.features.names | {"model": model, "augmentation": self.augmentation.label}

    @property
    def runs(self) -> int:
        return len(self.by_split) * self.model.value.training.seeds


@dataclass(frozen=True)
class Plan:
    study: Study
    inventory: Inventory
    datasets: dict[str, Prepared]
    pretraining: dict[str, list[Source]] = field(default_factory=dict)
    """For each encoder that SimCLR trains on a folder, its slides."""
    feature_sets: list[FeatureSet] = field(default_factory=list)
    configurations: list[Configuration] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def make_plan(path: Path) -> Plan:
    """Raises a Refusal that names all that is wrong with the study, its tables or its files."""
    problems = Problems()
    study = load_study(path, problems)
    with problems.gather("output"):
        checks.check_output(study)
    inventory = Inventory(study.output, study.digests)
    plan = Plan(study, inventory, prepare_datasets(study, inventory, problems))
    for encoder in study.encoders:
        with problems.gather(f"encoder {encoder.label}"):
            _check_encoder(plan, encoder)
    checks.check_validation(study, plan.datasets, problems)
    checks.check_analysis(study, plan.datasets, problems)
    checks.check_stains(study, plan.datasets, problems)
    problems.refuse_if_any()

    for name, dataset in plan.datasets.items():
        plan.notices.extend(f"{name}: {notice}" for notice in dataset.notices())
    _add_configurations(plan)
    if not plan.configurations:
        raise Refusal(*plan.notices, "no model can work with these features and augmentations.")
    if (runs := sum(each.runs for each in plan.configurations)) > MAX_RUNS:
        raise Refusal(f"the study has {runs:,} runs, and the limit is {MAX_RUNS:,}. Divide it.")
    return plan


def _check_encoder(plan: Plan, encoder: Entry[EncoderSpec]) -> None:
    study, spec = plan.study, encoder.value
    if not study.output.encoder(spec.key).exists():
        spec.from_source()
    if spec.simclr and isinstance(spec.simclr.slides, Path):
        recipe = Recipe(study.tiling, spec.simclr.mpp, study.seed)
        found = pretraining_slides(
            spec.simclr.slides, recipe, plan.inventory, plan.datasets.values()
        )
        plan.pretraining[encoder.label] = found


def _add_configurations(plan: Plan) -> None:
    left_out = defaultdict(list)
    for by_split in _feature_sets(plan):
        plan.feature_sets.extend(dict.fromkeys(by_split.values()))
        for model, augmentation in product(plan.study.models, plan.study.augmentations):
            configuration = Configuration(by_split, model, augmentation)
            if reason := _obstacle(plan, configuration):
                dataset = configuration.features.dataset
                left_out[reason].append(f"{model.label} with {augmentation.label} on {dataset}")
            else:
                plan.configurations.append(configuration)
    for reason, names in left_out.items():
        plan.notices.append(f"Left out, because {reason}: {some(dict.fromkeys(names))}.")


def _feature_sets(plan: Plan) -> Iterator[dict[str, FeatureSet]]:
    study = plan.study
    for name, dataset in plan.datasets.items():
        pairs: list[tuple[Entry[EncoderSpec] | None, Entry[Stain | None]]]
        stains = [s for s in study.stains if s.label in (dataset.stains or [s.label])]
        pairs = (
            [(None, Entry("none", None))]
            if dataset.ready_made
            else list(product(study.encoders, stains))
        )
        trained = plan.datasets[dataset.external_for or name]
        for encoder, stain in pairs:
            shared = FeatureSet(
                name, dataset.sources, encoder, stain, dataset.max_tiles, study.seed
            )
            simclr = encoder.value.simclr if encoder else None
            shared.encoder_key = encoder.value.key if encoder and not simclr else None
            shared.reference = stain.value.given_reference if stain.value else None
            if (simclr and simclr.slides == "training") or (stain.value and not shared.reference):
                yield {
                    split: replace(
                        shared,
                        split=split,
                        training=[trained.sources[s] for s, p in parts.items() if p == "train"],
                    )
                    for split, parts in trained.splits.items()
                }
            else:
                yield dict.fromkeys(dataset.splits, shared)


def _obstacle(plan: Plan, configuration: Configuration) -> str | None:
    model, augmentation = (
        configuration.model.value.component.type,
        configuration.augmentation.value.build(),
    )
    trained = plan.datasets[configuration.features.dataset].external_for
    in_training = plan.datasets[trained or configuration.features.dataset].has_coords
    if ("coordinates" in model.needs | augmentation.needs and not in_training) or (
        "coordinates" in model.needs
        and not plan.datasets[configuration.features.dataset].has_coords
    ):
        return "tile coordinates are needed and the features have none"
    if lost := sorted(model.needs & augmentation.destroys):
        return f"the model needs the tiles' {' and '.join(lost)}, which the augmentation destroys"
    return None
