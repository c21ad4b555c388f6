"""Expands a study into its feature sets and configurations, and finds every problem first."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path

from milbench.analysis.results import TUNED
from milbench.augment import Augmentation
from milbench.components import Component
from milbench.errors import Problems, Refusal, some
from milbench.features.weights import EncoderSpec
from milbench.slides.stain import Stain
from milbench.slides.tiling import Recipe
from milbench.storage import content_key
from milbench.study import checks
from milbench.study.datasets import Prepared, prepare_datasets
from milbench.study.feature_sets import FeatureSet
from milbench.study.inventory import Inventory, Source
from milbench.study.loading import load_study
from milbench.study.pretraining import pretraining_slides
from milbench.study.schema import Entry, Study, Trained

MAX_RUNS = 200_000
BLIND = (
    "These models do not read position, so turns and flips do nothing and shifts only drop tiles"
)


@dataclass(frozen=True)
class Configuration:
    by_split: dict[str, FeatureSet]
    """Usually the same feature set for every split."""
    model: Entry[Trained]
    augmentation: Entry[Component[Augmentation]]
    tuned: bool = False
    unnormalised: dict[str, FeatureSet] = field(default_factory=dict)
    """The second feature set of an augmentation that draws on one."""

    @property
    def features(self) -> FeatureSet:
        """The first split's, for all that they have in common."""
        return next(iter(self.by_split.values()))

    @property
    def names(self) -> dict[str, str]:
        model = self.model.label + TUNED * self.tuned
        return self.features.names | {"model": model, "augmentation": self.augmentation.label}

    @property
    def identity(self) -> str:
        """Sets it apart from every other configuration of its dataset, whatever the aliases."""
        entries = self.features.encoder, self.features.stain, self.model, self.augmentation
        return content_key([entry and entry.key for entry in entries], self.tuned)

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
    checks.check_methods(study, plan.datasets, problems)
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
    remarks = defaultdict(list)
    for by_split in _feature_sets(plan):
        plan.feature_sets.extend(dict.fromkeys(by_split.values()))
        plain = cache(_without_stain)
        for model, entry in product(plan.study.models, plan.study.augmentations):
            configuration, augmentation = Configuration(by_split, model, entry), entry.value.build()
            name = f"{model.label} with {entry.label} on {configuration.features.dataset}"
            if reason := _obstacle(plan, configuration, augmentation):
                remarks[f"Left out, because {reason}"].append(name)
                continue
            if augmentation.moves_tiles and not model.value.component.type.needs:
                remarks[BLIND].append(name)
            trains = not plan.datasets[configuration.features.dataset].external_for
            if augmentation.uses_unnormalised and trains:
                second = {split: plain(features) for split, features in by_split.items()}
                configuration = replace(configuration, unnormalised=second)
            plan.configurations.append(configuration)
    seconds = (f for each in plan.configurations for f in each.unnormalised.values())
    plan.feature_sets.extend(dict.fromkeys(seconds))
    for remark, names in remarks.items():
        plan.notices.append(f"{remark}: {some(dict.fromkeys(names))}.")


def _without_stain(features: FeatureSet) -> FeatureSet:
    return replace(features, stain=Entry("none", None), reference=None)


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


def _obstacle(plan: Plan, configuration: Configuration, augmentation: Augmentation) -> str | None:
    model, features = configuration.model.value.component.type, configuration.features
    tested = plan.datasets[features.dataset]
    trained = plan.datasets[tested.external_for or features.dataset]
    if reason := trained.lacking(model.needs | augmentation.needs) or tested.lacking(model.needs):
        return reason
    if augmentation.uses_unnormalised and not features.stain.value:
        return "`unnormalised` needs features with stain normalisation"
    if lost := sorted(model.needs & augmentation.destroys):
        return f"the model needs the tiles' {' and '.join(lost)}, which the augmentation destroys"
    return None
