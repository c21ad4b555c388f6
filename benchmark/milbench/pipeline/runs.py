"""The runs stage: gives each run its key, and trains those that have no record."""

from dataclasses import asdict, dataclass
from functools import partial
from itertools import product

import torch

from milbench.cohort.cohort import Cohort
from milbench.cohort.splits import Parts
from milbench.pipeline.records import Record, read_record, write_record
from milbench.pipeline.terminal import Terminal
from milbench.pipeline.trainer import RunSpec, SplitData, Trainer
from milbench.runtime.cluster import Cluster
from milbench.runtime.work import Failure
from milbench.storage import content_key
from milbench.study.plan import Configuration, Plan
from milbench.training.stack_size import stack_size, stacks

VERSION = 1  # raise it when the same inputs would train another model


@dataclass(frozen=True)
class PlannedRun:
    split: str
    seed_index: int
    spec: RunSpec


PlannedRuns = list[tuple[Configuration, list[PlannedRun]]]


def plan_runs(plan: Plan) -> PlannedRuns:
    """Call this after the features stage: a run's key holds the keys of its features."""
    prepared = {}
    for features in plan.feature_sets:
        files = {name: features.key(s.digest) for name, s in features.slides.items() if s.stored}
        for split, parts in plan.splits[features.dataset].items():
            data = _split_data(files, plan.cohorts[features.dataset], parts)
            # Names are left out: they only fix the order of the slides, which the lists hold.
            contents = (
                [(files[name], label) for name, label in data.train.items()],
                [(files[name], label) for name, label in data.val.items()],
                [(files[name], name) for name in data.test],
            )
            prepared[id(features), split] = data, content_key(len(data.classes), contents)

    def runs_of(configuration: Configuration) -> list[PlannedRun]:
        model, augmentation = configuration.model.value, configuration.augmentation.value
        training = asdict(model.training) | {"seeds": None}
        method = content_key(VERSION, model.component.identity, augmentation.identity, training)
        runs = []
        for split, index in product(configuration.splits, range(model.training.seeds)):
            data, data_key = prepared[id(configuration.features), split]
            seed = int(content_key(plan.study.seed, split, index), 16)
            key = content_key(method, data_key, seed)
            spec = RunSpec(key, data, model.component, augmentation, model.training, seed)
            runs.append(PlannedRun(split, index, spec))
        return runs

    return [(configuration, runs_of(configuration)) for configuration in plan.configurations]


def untrained(plan: Plan, planned: PlannedRuns) -> set[str]:
    """The keys of the runs that have yet to be trained."""
    keys = {run.spec.key for _, runs in planned for run in runs}
    records = ((key, read_record(plan.study.output.run(key))) for key in keys)
    return {key for key, record in records if record is None or record.retry}


def train_runs(
    plan: Plan, planned: PlannedRuns, waiting: set[str], cluster: Cluster, terminal: Terminal
) -> None:
    output, device = plan.study.output, cluster.device()
    specs: list[RunSpec] = []
    jobs = []
    unclaimed = set(waiting)  # two datasets may share a run
    for configuration, runs in planned:
        # Stacks are formed from all runs, so that a resumed study forms the same ones.
        for stack in stacks(runs, _stack_size(configuration, device), device):
            if chosen := [run.spec for run in stack if run.spec.key in unclaimed]:
                unclaimed -= {spec.key for spec in chosen}
                jobs.append(range(len(specs), len(specs) + len(chosen)))
                specs += chosen
    results = cluster.map(
        "trials",
        partial(Trainer, output, specs),
        jobs,
        workers_per_gpu=plan.study.resources.trials_per_gpu,
    )
    with terminal.progress("Training", len(specs), "runs") as advance:
        for job, result in results:
            if isinstance(result, Failure):
                for folder in (output.run(specs[index].key) for index in jobs[job]):
                    if (record := read_record(folder)) is None or record.retry:
                        write_record(folder, Record(failure=result.reason, retry=True))
            advance(len(jobs[job]))


def _stack_size(configuration: Configuration, device: str) -> int:
    model = configuration.model.value
    headers = [s.header for s in configuration.features.slides.values() if s.stored and s.header]
    if not headers or not model.component.type.stackable:
        return 0
    tiles = [model.training.tiles_per_step(header.tiles) for header in headers]
    try:
        with torch.random.fork_rng(devices=[]):
            built = model.component.build(headers[0].width, 2)
    except Exception:  # noqa: BLE001 - the runs will meet the same fault, and record it
        return 0
    return stack_size(built, tiles, headers[0].width, device)


def _split_data(files: dict[str, str], cohort: Cohort, parts: Parts) -> SplitData:
    labels: dict[str, dict[str, int]] = {"train": {}, "val": {}, "test": {}}
    for name, label in cohort.slides.select("slide_id", "label").rows():
        if name in files and name in parts:
            labels[parts[name]][name] = label
    return SplitData(files, cohort.classes, labels["train"], labels["val"], list(labels["test"]))
