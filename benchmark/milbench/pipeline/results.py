"""Gathers the present study's records into tables."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from milbench.analysis.results import (
    CONFIGURATION,
    GAN_CHECKS,
    GAN_LOSSES,
    SETUPS,
    SLIDE_COLUMNS,
    SUBGROUPS,
    Results,
)
from milbench.errors import Refusal
from milbench.pipeline.cases import draw_cases
from milbench.pipeline.manifest import ConfigurationEntry, Manifest
from milbench.pipeline.records import read_gan, read_map, read_record, read_search
from milbench.pipeline.setups import setup_rows
from milbench.pipeline.verdicts import Tested, metrics_of, prediction_table
from milbench.search_space import SearchRecord
from milbench.storage import OutputFolder, content_key


def _text(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, pl.String)


RUN_NAMES = (
    _text("run_id", *CONFIGURATION, "split")
    | {"seed": pl.Int64, "status": pl.String}
    | dict.fromkeys(("n_train", "n_val", "n_test"), pl.Int64)
)
RUN_DETAILS = (
    {"epoch": pl.Int64, "started": pl.Float64, "seconds": pl.Float64}
    | _text("node", "reason", "chosen", "folder", "other_rule")
    | {"thresholds": pl.List(pl.Float64)}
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
PLACES = _text("dataset", "encoder", "stain", "slide_id", "method") | dict.fromkeys(
    "xy", pl.Float64
)
CASES = _text(*CONFIGURATION, "slide_id", "label", "prediction") | {
    "probability": pl.Float64,
    "image": pl.Binary,
}
SECTIONS = {
    "encoder": ("encoder.", "simclr."),
    "stain": ("stain.",),
    "model": ("model.", "training.", "decision."),
    "augmentation": ("augmentation.",),
}
DATASETS = _text("dataset", "external_for", "subset_of") | {
    "classes": pl.List(pl.String),
    "positive": pl.Int64,
}


def gather_results(output: OutputFolder, manifest: Manifest, pictures: bool = True) -> Results:
    datasets = manifest.datasets
    metrics = {name: metrics_of(manifest, name) for name in datasets}
    runs, finished = [], {}
    tested: dict[str, list[Tested]] = {name: [] for name in datasets}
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
            outcome: dict[str, Any] = {"status": "failed", "reason": record.failure}
            try:
                if not record.failure:
                    finished[run.key] = replace(record, test={}, validation=[])
                    tested[name].append(Tested.of(run.run_id, record, configuration.decision))
                    outcome = tested[name][-1].outcome(datasets[name], metrics[name])
            except Refusal as refusal:  # the validation slides of a class have all failed
                outcome["reason"] = str(refusal)
            details = {key: getattr(record, key) for key in ("epoch", "started", "seconds", "node")}
            runs.append(details | record.history | row | outcome)
    scores = {metric: pl.Float64 for own in metrics.values() for metric in own}
    predictions = [prediction_table(datasets[name], records) for name, records in tested.items()]
    found = list(searches(output, manifest))
    results = Results(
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
        places=_frame(_places(output, manifest), PLACES),
        cases=_frame([], CASES),
        subgroups=_subgroups(manifest),
        setups=_frame(setup_rows(output, manifest, finished), SETUPS),
        primary=manifest.primary,
        baselines=manifest.baselines,
        margin=manifest.margin,
        notices=manifest.notices,
        settings=manifest.settings | manifest.versions,
        definitions=_definitions(manifest),
    )
    if not pictures:
        return results
    return replace(results, cases=_frame(draw_cases(output, manifest, results), CASES))


def _definitions(manifest: Manifest) -> dict[str, dict[str, str]]:
    def key(settings: dict[str, str], sections: tuple[str, ...]) -> str:
        own = {name: value for name, value in settings.items() if name.startswith(sections)}
        return content_key(own | {"training.seeds": None})

    return {
        axis: {c.names[axis]: key(c.settings, own) for c in manifest.configurations if not c.space}
        for axis, own in SECTIONS.items()
    }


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


def _cohort(manifest: Manifest) -> pl.DataFrame:
    rows = [
        (name, slide, patient, each.names[label], site, each.types.get(slide), each.bag_of(slide))
        for name, each in manifest.datasets.items()
        for slide, (patient, label, site) in each.slides.items()
    ]
    names = _text("dataset", "slide_id", "patient_id", "label", "site", "type", "bag")
    return pl.DataFrame(rows, names, orient="row")


def _subgroups(manifest: Manifest) -> pl.DataFrame:
    rows = [
        (name, column, group, slide)
        for name, dataset in manifest.datasets.items()
        for column, groups in dataset.subgroups.items()
        for group, slides in groups.items()
        for slide in slides
    ]
    return pl.DataFrame(rows, SUBGROUPS, orient="row")


def _places(output: OutputFolder, manifest: Manifest) -> Iterator[dict[str, Any]]:
    for entry in manifest.maps:
        if record := read_map(output.root / entry.file):
            for slide, (x, y) in record.places.items():
                yield entry.names | {"slide_id": slide, "x": x, "y": y, "method": record.method}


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
