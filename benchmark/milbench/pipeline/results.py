"""Gathers the present study's records into tables."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from milbench.analysis.results import CONFIGURATION, GAN_CHECKS, GAN_LOSSES, SLIDE_COLUMNS, Results
from milbench.errors import some
from milbench.pipeline.manifest import ConfigurationEntry, DatasetEntry, Manifest
from milbench.pipeline.records import Record, read_gan, read_record, read_search
from milbench.search_space import SearchRecord
from milbench.storage import OutputFolder
from milbench.training.classification import BY_PATIENT, Scored, metric_names


def _text(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, pl.String)


RUN_NAMES = (
    _text("run_id", *CONFIGURATION, "split")
    | {"seed": pl.Int64, "status": pl.String}
    | dict.fromkeys(("n_train", "n_val", "n_test"), pl.Int64)
)
RUN_DETAILS = {"epoch": pl.Int64, "started": pl.Float64, "seconds": pl.Float64} | _text(
    "node", "reason", "chosen", "folder"
)
CURVES = _text("run_id") | dict.fromkeys(("train_loss", "val_loss"), pl.List(pl.Float64))
TRIALS = _text(*CONFIGURATION, "split", "state", "params", "reason") | {
    "trial": pl.Int64,
    "score": pl.Float64,
}
IMPORTANCE = _text(*CONFIGURATION, "split", "option") | {"importance": pl.Float64}
DISTANCES = _text("dataset", "encoder", "stain", "group") | {"distances": pl.List(pl.Float32)}
GANS = (
    _text("dataset", "encoder", "stain", "augmentation", "split")
    | dict.fromkeys([*GAN_CHECKS, "finished"], pl.Float64)
    | dict.fromkeys(GAN_LOSSES, pl.List(pl.Float64))
)
VERSIONS = _text(*CONFIGURATION, "label") | {"slides": pl.Int64, "versions": pl.Float64}
DATASETS = _text("dataset", "external_for", "subset_of") | {
    "classes": pl.List(pl.String),
    "positive": pl.Int64,
}


def gather_results(output: OutputFolder, manifest: Manifest) -> Results:
    datasets = manifest.datasets
    metrics = {name: _metrics_of(dataset) for name, dataset in datasets.items()}
    runs = []
    tested: dict[str, list[tuple[str, Record]]] = {name: [] for name in datasets}
    for configuration in manifest.configurations:
        name = configuration.names["dataset"]
        for run in configuration.runs:
            folder = output.run(run.key)
            chosen = json.dumps(run.chosen) if run.chosen else None
            row = (
                vars(run)
                | configuration.names
                | {"folder": output.relative(folder), "chosen": chosen}
            )
            if (record := read_record(folder)) is None:
                runs.append(row | {"status": "pending", "reason": "it has not been trained yet."})
                continue
            runs.append(
                vars(record)
                | record.history
                | row
                | _outcome(record, datasets[name], metrics[name])
            )
            if not record.failure:
                tested[name].append((run.run_id, record))

    scores = {metric: pl.Float64 for own in metrics.values() for metric in own}
    predictions = [_predictions(datasets[name], records) for name, records in tested.items()]
    found = list(searches(output, manifest))
    return Results(
        name=manifest.name,
        datasets=_frame(
            (vars(each) | {"dataset": name} for name, each in datasets.items()), DATASETS
        ),
        cohort=_cohort(manifest),
        splits=_splits(manifest),
        slides=slide_table(manifest.slides),
        runs=_frame(runs, RUN_NAMES | scores | RUN_DETAILS),
        predictions=pl.concat(predictions, how="diagonal"),
        curves=_frame(runs, CURVES),
        trials=_frame(_trials(found, manifest.search_budget), TRIALS),
        importance=_frame(_importance(found, manifest.search_budget), IMPORTANCE),
        distances=_frame(_distances(output, manifest), DISTANCES),
        gans=_frame(_gans(output, manifest), GANS),
        versions=_frame(_versions(manifest), VERSIONS),
        primary=manifest.primary,
        baselines=manifest.baselines,
        notices=manifest.notices,
        settings=manifest.settings | manifest.versions,
    )


def slide_table(rows: list[dict[str, Any]]) -> pl.DataFrame:
    return _frame(rows, SLIDE_COLUMNS)


Found = tuple[ConfigurationEntry, str, SearchRecord]


def searches(output: OutputFolder, manifest: Manifest) -> Iterator[Found]:
    for configuration in manifest.configurations:
        for split, key in {run.split: run.search for run in configuration.runs}.items():
            if key is not None:
                yield configuration, split, read_search(output.search(key))


def _frame(rows: Iterable[Mapping[str, Any]], schema: dict[str, Any]) -> pl.DataFrame:
    listed = list(rows)
    return pl.DataFrame({name: [row.get(name) for row in listed] for name in schema}, schema)


def _metrics_of(dataset: DatasetEntry) -> list[str]:
    names = metric_names(dataset.classes)
    labels = {(patient, label) for patient, label, _ in dataset.slides.values()}
    one_label_each = len(labels) == len(dict(labels))
    return [*names, *(BY_PATIENT + name for name in names if one_label_each)]


def _outcome(record: Record, dataset: DatasetEntry, metrics: list[str]) -> dict[str, Any]:
    if record.failure:
        return {"status": "failed", "reason": record.failure}
    patients, labels, _ = map(
        np.array, zip(*map(dataset.slides.__getitem__, record.probabilities), strict=True)
    )
    probabilities = np.array(list(record.probabilities.values()))
    slides = Scored(labels, probabilities, dataset.classes, dataset.positive)
    scores = slides.metrics()
    if len(metrics) > len(scores):
        by_patient = slides.by_patient(patients).metrics()
        scores |= {BY_PATIENT + name: value for name, value in by_patient.items()}
    absent = [name for label, name in enumerate(dataset.classes) if label not in labels]
    reason = f"some metrics are undefined: no test slide is of class {some(absent)}."
    return scores | {"status": "ok", "reason": reason if absent else None}


def _predictions(dataset: DatasetEntry, runs: list[tuple[str, Record]]) -> pl.DataFrame:
    classes = dataset.classes
    rows = [
        (run_id, slide, patient, classes[label], classes[p.index(max(p))], *p)
        for run_id, record in runs
        for slide, p in record.probabilities.items()
        for patient, label, _ in [dataset.slides[slide]]
    ]
    names = _text("run_id", "slide_id", "patient_id", "label", "prediction")
    return pl.DataFrame(rows, names | {f"p_{name}": pl.Float64 for name in classes}, orient="row")


def _cohort(manifest: Manifest) -> pl.DataFrame:
    rows = [
        (name, slide, patient, dataset.classes[label], site)
        for name, dataset in manifest.datasets.items()
        for slide, (patient, label, site) in dataset.slides.items()
    ]
    return pl.DataFrame(
        rows, _text("dataset", "slide_id", "patient_id", "label", "site"), orient="row"
    )


def _splits(manifest: Manifest) -> pl.DataFrame:
    rows = [
        (name, split, slide, part)
        for name, dataset in manifest.datasets.items()
        for split, parts in dataset.splits.items()
        for slide, part in parts.items()
    ]
    return pl.DataFrame(rows, _text("dataset", "split", "slide_id", "part"), orient="row")


def _trials(found: list[Found], budget: int) -> Iterator[dict[str, Any]]:
    for configuration, split, record in found:
        for number, trial in enumerate(record.trials[:budget], 1):
            score = trial.scores[-1] if trial.scores else None
            own = {
                "split": split,
                "trial": number,
                "score": score,
                "params": json.dumps(trial.params),
            }
            yield vars(trial) | configuration.names | own


def _importance(found: list[Found], budget: int) -> Iterator[dict[str, Any]]:
    for configuration, split, record in found:
        for option, share in record.importance.get(budget, {}).items():
            yield configuration.names | {"split": split, "option": option, "importance": share}


def _distances(output: OutputFolder, manifest: Manifest) -> Iterator[dict[str, Any]]:
    for entry in manifest.distances:
        for group in pl.read_parquet(output.root / entry.file, glob=False):
            yield entry.names | {"group": group.name, "distances": group.to_list()}


def _gans(output: OutputFolder, manifest: Manifest) -> Iterable[dict[str, Any]]:
    rows = {}
    for configuration in manifest.configurations:
        names = configuration.names
        for split, key in configuration.gans.items():
            if not (record := read_gan(output.gan(key))).failure:
                own = {
                    "split": split,
                    "finished": record.finished,
                    **record.checks,
                    **record.losses,
                }
                rows[names["dataset"], names["augmentation"], key] = names | own  # models share it
    return rows.values()


def _versions(manifest: Manifest) -> Iterator[dict[str, Any]]:
    for configuration in manifest.configurations:
        for label, slides, versions in configuration.versions:
            yield configuration.names | {"label": label, "slides": slides, "versions": versions}
