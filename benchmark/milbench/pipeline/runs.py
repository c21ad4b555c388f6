"""The runs stage: lays out every run, and trains those that have no record."""

from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch

from milbench.augment.generated import WithGan
from milbench.pipeline.records import Record, is_waiting, write_record
from milbench.pipeline.revisions import Revisions
from milbench.pipeline.specs import GanSpec, Method, RunSpec, SearchSpec, SplitData
from milbench.pipeline.terminal import Terminal
from milbench.pipeline.workers.trainer import Trainer
from milbench.runtime.work import Failure, Runner
from milbench.storage import content_key
from milbench.study.feature_sets import FeatureSet
from milbench.study.plan import Configuration, Plan
from milbench.study.prepared import Prepared
from milbench.training.stack_size import is_replayed, stack_size, stacks


@dataclass(frozen=True)
class PlannedRun:
    split: str
    seed_index: int
    spec: RunSpec
    chosen: dict[str, Any] = field(default_factory=dict)
    search: SearchSpec | None = None


@dataclass(frozen=True)
class Group:
    """The runs of one configuration."""

    configuration: Configuration
    runs: list[PlannedRun]
    external_for: str | None = None


def plan_runs(plan: Plan) -> list[Group]:
    """Call this after the features stage: a run's key holds the keys of its features."""
    files = {
        features: {name: bag.key for name, bag in features.bags(plan.inventory).items()}
        for features in plan.feature_sets
    }

    @cache
    def data(
        features: FeatureSet,
        split: str,
        second: FeatureSet | None,
        with_regions: bool,
        *others: FeatureSet,
    ) -> SplitData:
        found = _split_data(files[features], plan.datasets[features.dataset], split)
        seen = {*found.train, *found.val} if with_regions else ()
        return replace(
            found,
            unnormalised=files[second] if second else {},
            tumour={name: key for name, key in features.tumour.items() if name in seen},
            others={f"{o.dataset}/{name}": key for o in others for name, key in files[o].items()},
        )

    groups, revisions = [], Revisions(plan.inventory)
    for configuration in plan.configurations:
        model = configuration.model.value
        method = Method(model.component, configuration.augmentation.value, model.training)
        augmentation = method.augmentation.build()
        settings = augmentation.gan if isinstance(augmentation, WithGan) else None
        runs = []
        for split, features in configuration.by_split.items():
            second, others = configuration.unnormalised.get(split), configuration.others
            drawn = model.training.needs_regions
            own = data(features, split, second, drawn, *(each[split] for each in others))
            gan_seed = int(content_key(plan.study.seed, split), 16) % 2**62
            gan = GanSpec(settings, own, gan_seed) if settings and own.train else None
            for index in range(model.training.seeds):
                seed = int(content_key(plan.study.seed, split, index), 16)
                spec = RunSpec(method, own, seed, gan=gan, keeps_tile_scores=index == 0)
                runs.append(PlannedRun(split, index, revisions.added_to(spec)))
        groups.append(
            Group(configuration, runs, plan.datasets[configuration.features.dataset].external_for)
        )
    return groups


def with_external_tests(groups: list[Group]) -> list[Group]:
    """Gives each external set's runs the models that they test: untuned, and tuned if any are."""
    trained = [group for group in groups if not group.external_for]
    tests = []
    for external, group in product((each for each in groups if each.external_for), trained):
        untuned = replace(group.configuration, tuned=False)
        if untuned.names == external.configuration.names | {"dataset": external.external_for}:
            runs = [
                replace(
                    run,
                    spec=replace(
                        own.spec, method=run.spec.method, weights_of=run.spec.key, gan=None
                    ),
                    search=None,
                )
                for run, own in zip(group.runs, external.runs, strict=True)
            ]
            configuration = replace(external.configuration, tuned=group.configuration.tuned)
            tests.append(Group(configuration, runs, external.external_for))
    return trained + tests


def untrained(plan: Plan, groups: list[Group]) -> set[str]:
    """The keys of the runs that have yet to be done."""
    keys = {run.spec.key for group in groups for run in group.runs}
    return {key for key in keys if is_waiting(plan.study.output.run(key))}


def train_runs(
    plan: Plan, groups: list[Group], waiting: set[str], cluster: Runner, terminal: Terminal
) -> None:
    device = cluster.device()
    unclaimed = set(waiting)  # two configurations may share a run
    training: list[list[RunSpec]] = []
    testing: list[list[RunSpec]] = []
    for group in groups:
        # Stacks are formed from all runs, so that a resumed study forms the same ones.
        for stack in stacks(group.runs, _stack_size(plan, group, device), device):
            if chosen := [run.spec for run in stack if run.spec.key in unclaimed]:
                unclaimed -= {spec.key for spec in chosen}
                (testing if chosen[0].weights_of else training).append(chosen)
    _schedule(plan, training, "Training", cluster, terminal)
    _schedule(plan, testing, "Testing on external data", cluster, terminal)


def _schedule(
    plan: Plan, jobs: list[list[RunSpec]], title: str, cluster: Runner, terminal: Terminal
) -> None:
    output, per_gpu = plan.study.output, plan.study.resources.trials_per_gpu
    results = cluster.map("trials", partial(Trainer, output, jobs), range(len(jobs)), per_gpu)
    with terminal.progress(title, sum(map(len, jobs)), "runs") as advance:
        for index, result in results:
            if isinstance(result, Failure):
                for folder in (output.run(spec.key) for spec in jobs[index]):
                    if is_waiting(folder):
                        write_record(folder, Record(failure=result.reason, retry=True))
            advance(len(jobs[index]))


def _stack_size(plan: Plan, group: Group, device: str) -> int:
    model = group.configuration.model.value
    headers = list(filter(None, map(plan.inventory.header, group.runs[0].spec.data.files.values())))
    one_method = not (group.configuration.tuned or group.external_for)
    if (
        not (headers and one_method and model.component.type.stackable)
        or model.training.members > 1
    ):
        return 0
    tiles = [model.training.tiles_per_step(header.tiles) for header in headers]
    with torch.random.fork_rng(devices=[]):
        built = model.component.build(headers[0].width, len(group.runs[0].spec.data.classes))
    if is_replayed(built, tiles, model.training, device):
        return 0
    return stack_size(built, tiles, headers[0].width, device)


def _split_data(files: dict[str, str], dataset: Prepared, split: str) -> SplitData:
    labels: dict[str, dict[str, int]] = {"train": {}, "val": {}, "test": {}}
    parts = dataset.splits[split]
    for name, slides in dataset.bags.items():
        # A patient's slides share a label, and a part if they have one.
        if name in files and (used := [slide for slide in slides if slide in parts]):
            labels[parts[used[0]]][name] = dataset.labels[used[0]]
    train, val, test = labels.values()
    numbers: dict[str, int] = {}
    patients = [numbers.setdefault(dataset.patients[name], len(numbers)) for name in train]
    positive = dataset.cohort.positive
    return SplitData(
        files, dataset.classes, train, val, list(test), positive=positive, patients=patients
    )
