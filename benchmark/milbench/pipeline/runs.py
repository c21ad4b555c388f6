"""The runs stage: gives each run its key, and trains those that have no record."""

from dataclasses import asdict, dataclass
from functools import partial
from itertools import product

from milbench.cohort.cohort import Cohort
from milbench.cohort.splits import Parts
from milbench.pipeline.records import Record, read_record, write_record
from milbench.pipeline.terminal import Terminal
from milbench.pipeline.trainer import RunSpec, SplitData, Trainer
from milbench.runtime.cluster import Cluster
from milbench.runtime.work import Failure
from milbench.storage import content_key
from milbench.study.plan import Configuration, Plan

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


def untrained(plan: Plan, planned: PlannedRuns) -> list[list[RunSpec]]:
    """Each configuration's runs that have yet to be trained."""
    seen = set()
    waiting = []
    for _, runs in planned:
        specs = []
        for spec in (run.spec for run in runs if run.spec.key not in seen):
            seen.add(spec.key)
            record = read_record(plan.study.output.run(spec.key))
            if record is None or record.retry:
                specs.append(spec)
        if specs:
            waiting.append(specs)
    return waiting


def train_runs(
    plan: Plan, waiting: list[list[RunSpec]], cluster: Cluster, terminal: Terminal
) -> None:
    output = plan.study.output
    specs = [spec for configuration in waiting for spec in configuration]
    jobs = [[index] for index in range(len(specs))]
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


def _split_data(files: dict[str, str], cohort: Cohort, parts: Parts) -> SplitData:
    labels: dict[str, dict[str, int]] = {"train": {}, "val": {}, "test": {}}
    for name, label in cohort.slides.select("slide_id", "label").rows():
        if name in files and name in parts:
            labels[parts[name]][name] = label
    return SplitData(files, cohort.classes, labels["train"], labels["val"], list(labels["test"]))
