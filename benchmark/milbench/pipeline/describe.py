"""Puts a plan into plain values: for the terminal, `slides.csv` and the manifest."""

from dataclasses import asdict
from importlib.metadata import version
from platform import python_version
from typing import Any

import polars as pl

from milbench.cohort.splits import SCHEMES
from milbench.errors import count
from milbench.pipeline.manifest import (
    ConfigurationEntry,
    DatasetEntry,
    Manifest,
    RunEntry,
    without_password,
)
from milbench.pipeline.runs import Group, PlannedRun
from milbench.pipeline.terminal import Terminal
from milbench.storage import content_key
from milbench.study.plan import Plan

PACKAGES = ("milbench", "torch", "timm", "numpy", "ray", "mlflow", "openslide-python")


def show_plan(plan: Plan, terminal: Terminal) -> None:
    for name, cohort in plan.cohorts.items():
        sizes = dict(cohort.slides["label"].value_counts().rows())
        classes = ", ".join(
            f"{sizes[label]:,} {text}{' (positive)' * (label == cohort.positive)}"
            for label, text in enumerate(cohort.classes)
        )
        patients = count(cohort.slides["patient_id"].n_unique(), "patient")
        splits = count(len(plan.splits[name]), "split")
        terminal.say(
            f"{name}: {count(len(cohort.slides), 'slide')} of {patients}; {classes}; {splits}"
        )
    runs = sum(configuration.runs for configuration in plan.configurations)
    terminal.say(f"{count(len(plan.configurations), 'configuration')}, {count(runs, 'run')}")
    terminal.notices(plan.notices)


def plan_table(plan: Plan) -> pl.DataFrame:
    return pl.DataFrame([each.names | {"runs": each.runs} for each in plan.configurations])


def slide_rows(plan: Plan) -> list[dict[str, Any]]:
    output = plan.study.output
    return [
        features.names
        | {"slide_id": name, "status": state.status, "reason": state.reason}
        | (
            {
                "mpp": state.header.mpp,
                "tiles": state.header.tiles,
                "features": output.relative(output.features(features.key(state.digest))),
            }
            if state.stored and state.header
            else {}
        )
        for features in plan.feature_sets
        for name, state in features.slides.items()
    ]


def manifest_of(plan: Plan, groups: list[Group]) -> Manifest:
    study = plan.study
    datasets = {
        name: DatasetEntry(
            cohort.classes,
            cohort.positive,
            {slide: (patient, label, site) for slide, patient, label, site in cohort.slides.rows()},
            plan.splits[name],
            study.datasets[name].external_for,
        )
        for name, cohort in plan.cohorts.items()
    }
    assert study.splits is not None
    scheme = next(name for name, kind in SCHEMES.items() if isinstance(study.splits, kind))
    settings = {"seed": str(study.seed)} | _flat(
        "splits", {"scheme": scheme, **asdict(study.splits)}
    )
    if study.encoders:
        settings |= _flat("tiling", asdict(study.tiling))
    if study.search.has_ranges:
        settings |= _flat(
            "search",
            {k: getattr(study.search.settings, k) for k in ("trials", "objective", "prune")},
        )
    return Manifest(
        name=study.name,
        experiment=study.mlflow.experiment or study.name,
        tracking_server=study.mlflow.uri and without_password(study.mlflow.uri),
        datasets=datasets,
        slides=slide_rows(plan),
        configurations=[_configuration(group, datasets) for group in groups],
        primary=study.analysis.metric,
        baselines=study.analysis.baselines,
        search_objective=study.search.settings.objective,
        search_budget=study.search.settings.trials,
        notices=plan.notices,
        settings=settings,
        versions={"python": python_version()} | {name: version(name) for name in PACKAGES},
    )


def _configuration(group: Group, datasets: dict[str, DatasetEntry]) -> ConfigurationEntry:
    configuration = group.configuration
    name = configuration.features.dataset
    dataset = datasets[name]

    def entry(run: PlannedRun) -> RunEntry:
        data = run.spec.data
        truth = [dataset.slides[slide][1] for slide in data.test]
        run_id = content_key(run.spec.key, name, truth, dataset.positive, configuration.tuned)
        n_train, n_val, n_test = map(len, (data.train, data.val, data.test))
        search = run.search.key if run.search else None
        return RunEntry(
            run_id,
            run.spec.key,
            run.split,
            run.seed_index,
            n_train,
            n_val,
            n_test,
            run.chosen,
            search,
        )

    model = configuration.model.value
    settings = (
        _flat("model", model.component.options)
        | _flat("augmentation", configuration.augmentation.value.options)
        | _flat("training", asdict(model.training))
    )
    if encoder := configuration.features.encoder:
        spec = encoder.value
        settings |= _flat("encoder", spec.component.options | asdict(spec.shortcuts))
    space = search.space if (search := group.runs[0].search) else {}
    settings |= {name: "tuned" for run in group.runs for name in run.chosen}
    return ConfigurationEntry(configuration.names, settings, list(map(entry, group.runs)), space)


def _flat(prefix: str, values: dict[str, Any]) -> dict[str, str]:
    # A path goes by its file's name, so that nothing stored depends on where it lies.
    return {f"{prefix}.{key}": str(getattr(value, "name", value)) for key, value in values.items()}
