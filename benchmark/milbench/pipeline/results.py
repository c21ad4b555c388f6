"""Gathers the present study's records into tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from milbench.analysis.results import CONFIGURATION, SLIDE_COLUMNS, Results
from milbench.errors import some
from milbench.pipeline.manifest import DatasetEntry, Manifest
from milbench.pipeline.records import Record, read_record
from milbench.storage import OutputFolder
from milbench.training.classification import BINARY_METRICS, METRICS, metrics

RUN_COLUMNS = {
    **dict.fromkeys(("run_id", *CONFIGURATION, "split"), pl.String),
    "seed": pl.Int64,
    "status": pl.String,
    **dict.fromkeys(("n_train", "n_val", "n_test"), pl.Int64),
    **dict.fromkeys(METRICS + BINARY_METRICS, pl.Float64),
    "epoch": pl.Int64,
    **dict.fromkeys(("started", "seconds"), pl.Float64),
    **dict.fromkeys(("node", "reason", "folder"), pl.String),
}
PREDICTION_COLUMNS = dict.fromkeys(
    ("run_id", "slide_id", "patient_id", "label", "prediction"), pl.String
)


def gather_results(output: OutputFolder, manifest: Manifest) -> Results:
    rows, curves = [], {}
    tested: dict[str, list[tuple[str, Record]]] = {name: [] for name in manifest.datasets}
    for configuration in manifest.configurations:
        name = configuration.names["dataset"]
        for run in configuration.runs:
            folder = output.run(run.key)
            row = vars(run) | configuration.names | {"folder": output.relative(folder)}
            if (record := read_record(folder)) is None:
                rows.append(row | {"status": "pending", "reason": "it has not been trained yet."})
                continue
            rows.append(vars(record) | row | _outcome(record, manifest.datasets[name]))
            curves[run.run_id] = record.history
            if not record.failure:
                tested[name].append((run.run_id, record))
    predictions = [_predictions(manifest.datasets[name], runs) for name, runs in tested.items()]
    return Results(
        name=manifest.name,
        runs=pl.DataFrame(
            [[row.get(c) for c in RUN_COLUMNS] for row in rows], RUN_COLUMNS, orient="row"
        ),
        predictions=pl.concat(predictions, how="diagonal"),
        curves=curves,
        slides=slide_table(manifest.slides),
        cohort=_cohort(manifest),
        splits=pl.DataFrame(
            list(_split_rows(manifest)), ["dataset", "split", "slide_id", "part"], orient="row"
        ),
        metrics=list(METRICS + BINARY_METRICS),
        notices=manifest.notices,
        settings=manifest.settings | manifest.versions,
    )


def slide_table(rows: list[dict[str, Any]]) -> pl.DataFrame:
    return pl.DataFrame(rows, SLIDE_COLUMNS)


def _outcome(record: Record, dataset: DatasetEntry) -> dict[str, Any]:
    if record.failure:
        return {"status": "failed", "reason": record.failure}
    labels = np.array([dataset.slides[slide][1] for slide in record.probabilities])
    scores = metrics(labels, np.array(list(record.probabilities.values())), dataset.positive)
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
    schema = PREDICTION_COLUMNS | {f"p_{name}": pl.Float64 for name in classes}
    return pl.DataFrame(rows, schema, orient="row")


def _cohort(manifest: Manifest) -> pl.DataFrame:
    rows = [
        (name, slide, patient, dataset.classes[label], site)
        for name, dataset in manifest.datasets.items()
        for slide, (patient, label, site) in dataset.slides.items()
    ]
    schema = dict.fromkeys(("dataset", "slide_id", "patient_id", "label", "site"), pl.String)
    return pl.DataFrame(rows, schema, orient="row")


def _split_rows(manifest: Manifest) -> Iterator[tuple[str, str, str, str]]:
    for name, dataset in manifest.datasets.items():
        for split, parts in dataset.splits.items():
            for slide, part in parts.items():
                yield name, split, slide, part
