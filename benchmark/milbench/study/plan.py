"""Expands a study into its feature sets and configurations, and finds every problem first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from milbench.analysis.results import TUNED
from milbench.augment import Augmentation
from milbench.augment.generated import WithGan
from milbench.components import Component
from milbench.errors import Problems, Refusal, some
from milbench.features.weights import EncoderSpec
from milbench.slides.stain import Stain
from milbench.slides.tiling import Recipe
from milbench.storage import Digests, content_key, intact
from milbench.study import checks
from milbench.study.datasets import prepare_datasets
from milbench.study.entries import with_fixed_epochs
from milbench.study.feature_sets import FeatureSet
from milbench.study.imbalance import imbalance_notices
from milbench.study.inventory import Inventory, Source
from milbench.study.loading import load_study
from milbench.study.prepared import Prepared
from milbench.study.pretraining import pretraining_slides
from milbench.study.schema import Entry, Study, Tilings, Trained

MaybeEncoder = Entry[EncoderSpec] | None
NO_STAIN: Entry[Stain | None] = Entry("none", None)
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
    others: list[dict[str, FeatureSet]] = field(default_factory=list)
    """Those of the datasets from which the model learns Other."""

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
    retiled: dict[str, dict[str, Prepared]] = field(default_factory=dict)
    """The same datasets again, for each encoder whose tiles are not the first one's."""

    def datasets_for(self, encoder: MaybeEncoder) -> dict[str, Prepared]:
        return self.retiled.get(encoder.label, self.datasets) if encoder else self.datasets


def make_plan(path: Path, digests: Digests | None = None) -> Plan:
    """Raises a Refusal that names all that is wrong with the study, its tables or its files.

    `digests` has what an earlier plan of the same study learned of the files.
    """
    problems = Problems()
    study = load_study(path, problems)
    study = replace(study, digests=digests or study.digests)
    with problems.gather("output"):
        checks.check_output(study)
    inventory = Inventory(study.output, study.digests)
    plan = Plan(study, inventory, prepare_datasets(study, inventory, problems))
    for encoder in study.encoders:
        with problems.gather(f"encoder {encoder.label}"):
            _check_encoder(plan, encoder)
    checks.check_validation(study, plan.datasets, problems)
    checks.check_decisions(study, plan.datasets, problems)
    checks.check_analysis(study, plan.datasets, problems)
    checks.check_methods(study, plan.datasets, problems)
    checks.check_stains(study, plan.datasets, problems)
    problems.refuse_if_any()
    _add_tilings(plan, problems)
    problems.refuse_if_any()

    for name, dataset in plan.datasets.items():
        plan.notices.extend(f"{name}: {notice}" for notice in dataset.notices())
    plan.notices.extend(imbalance_notices(study, plan.datasets))
    _add_configurations(plan)
    for name, dataset in plan.datasets.items():
        if dataset.other_for and all(each.dataset != name for each in plan.feature_sets):
            plan.notices.append(f"{name}: Not used, for no model has `other_from: external`.")
    if not plan.configurations:
        raise Refusal(*plan.notices, "no model can work with these features and augmentations.")
    if (runs := sum(each.runs for each in plan.configurations)) > MAX_RUNS:
        raise Refusal(f"the study has {runs:,} runs, and the limit is {MAX_RUNS:,}. Divide it.")
    return plan


def _add_tilings(plan: Plan, problems: Problems) -> None:
    study, prepared = plan.study, list[tuple[Tilings, dict[str, Prepared]]]()
    for label, tilings in study.encoder_tilings.items():
        if tilings != study.tiled:
            datasets = next((found for same, found in prepared if same == tilings), None)
            own = replace(study, tiled=tilings)
            plan.retiled[label] = datasets or prepare_datasets(own, plan.inventory, problems)
            prepared.append((tilings, plan.retiled[label]))


def _check_encoder(plan: Plan, encoder: Entry[EncoderSpec]) -> None:
    study, spec = plan.study, encoder.value
    if not intact(study.output.encoder(spec.key)):
        spec.from_source()
    if spec.simclr and isinstance(spec.simclr.slides, Path):
        recipe = Recipe(study.encoder_tilings[encoder.label].usual, spec.simclr.mpp, study.seed)
        found = pretraining_slides(
            spec.simclr.slides, recipe, plan.inventory, plan.datasets.values()
        )
        plan.pretraining[encoder.label] = found


def _add_configurations(plan: Plan) -> None:
    study, remarks = plan.study, defaultdict(list)
    unstained = next((stain for stain in study.stains if not stain.value), NO_STAIN)
    made: dict[tuple[str, str | None, str], dict[str, FeatureSet]] = {}

    def feature_sets(
        name: str, encoder: MaybeEncoder, stain: Entry[Stain | None]
    ) -> dict[str, FeatureSet]:
        if (key := (name, encoder.label if encoder else None, stain.label)) not in made:
            made[key] = _feature_sets(plan, name, encoder, stain)
            plan.feature_sets.extend(dict.fromkeys(made[key].values()))
        return made[key]

    for name, dataset in plan.datasets.items():
        if dataset.other_for:
            continue
        encoders: Sequence[MaybeEncoder] = [None] if dataset.ready_made else study.encoders
        chosen = [
            stain for stain in study.stains if stain.label in (dataset.stains or [stain.label])
        ]
        stains = [unstained] if dataset.ready_made else chosen
        models = _models(plan, dataset.external_for or name)
        for encoder, stain, model, entry in product(encoders, stains, models, study.augmentations):
            configuration = Configuration(feature_sets(name, encoder, stain), model, entry)
            augmentation, pair = entry.value.build(), f"{model.label} with {entry.label} on {name}"
            if reason := _obstacle(plan, configuration, augmentation):
                remarks[f"Left out, because {reason}"].append(pair)
                continue
            if augmentation.moves_tiles and not model.value.component.type.needs:
                remarks[BLIND].append(pair)
            if augmentation.uses_unnormalised and not dataset.external_for:
                second = feature_sets(name, encoder, unstained)
                configuration = replace(configuration, unnormalised=second)
            if model.value.training.other_from == "external" and not dataset.external_for:
                others = [feature_sets(each, encoder, stain) for each in _others(plan, name)]
                configuration = replace(configuration, others=others)
            plan.configurations.append(configuration)
    for remark, pairs in remarks.items():
        plan.notices.append(f"{remark}: {some(dict.fromkeys(pairs))}.")


def _models(plan: Plan, trained: str) -> list[Entry[Trained]]:
    supplied = any("val" in parts.values() for parts in plan.datasets[trained].splits.values())
    if supplied or plan.study.states_validation(trained):
        return with_fixed_epochs(plan.study.models)
    return plan.study.models


def _feature_sets(
    plan: Plan, name: str, encoder: MaybeEncoder, stain: Entry[Stain | None]
) -> dict[str, FeatureSet]:
    """One for each split: the same one, unless something in it is fitted on the training part."""
    datasets = plan.datasets_for(encoder)
    dataset = datasets[name]
    simclr = encoder.value.simclr if encoder else None
    shared = FeatureSet(
        name, dataset.sources, encoder, stain, dataset.max_tiles, plan.study.seed, dataset.bags
    )
    shared.encoder_key = encoder.value.key if encoder and not simclr else None
    shared.reference = stain.value.given_reference if stain.value else None
    if not (simclr and simclr.slides == "training") and (shared.reference or not stain.value):
        return dict.fromkeys(dataset.splits, shared)
    trained, found = datasets[dataset.external_for or dataset.other_for or name], {}
    for split, parts in trained.splits.items():
        training = [trained.sources[slide] for slide, part in parts.items() if part == "train"]
        found[split] = replace(shared, split=split, training=training, tumour={})
    return found


def _others(plan: Plan, trained: str) -> list[str]:
    return [name for name, dataset in plan.datasets.items() if dataset.other_for == trained]


def _obstacle(plan: Plan, configuration: Configuration, augmentation: Augmentation) -> str | None:
    model, features = configuration.model.value.component.type, configuration.features
    tested = plan.datasets[features.dataset]
    trained = plan.datasets[tested.external_for or features.dataset]
    if reason := trained.lacking(model.needs | augmentation.needs) or tested.lacking(model.needs):
        return reason
    training = configuration.model.value.training
    if training.needs_regions and not trained.outlines:
        return "drawn regions are needed and the dataset has no `regions`"
    others = _others(plan, tested.external_for or features.dataset)
    if training.other_from == "external":
        needs = model.needs | augmentation.needs
        if reason := next(filter(None, (plan.datasets[o].lacking(needs) for o in others)), None):
            return reason
        if not others:
            return "no dataset is declared `other_for` this one"
    if training.other_from and isinstance(augmentation, WithGan):
        return "GANs and balancing know no class Other"
    if augmentation.uses_unnormalised and not features.stain.value:
        return "`unnormalised` needs features with stain normalisation"
    if lost := sorted(model.needs & augmentation.destroys):
        return f"the model needs the tiles' {' and '.join(lost)}, which the augmentation destroys"
    return None
