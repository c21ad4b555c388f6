"""Puts a plan into plain values: for `slides.csv` and the manifest."""

from collections import Counter
from dataclasses import asdict
from importlib.metadata import version
from platform import python_version
from typing import Any

from milbench.augment.balancing import Balancing
from milbench.cohort.splits import SCHEMES
from milbench.pipeline.manifest import (
    ConfigurationEntry,
    DatasetEntry,
    DistancesEntry,
    Manifest,
    RunEntry,
    without_password,
)
from milbench.pipeline.runs import Group, PlannedRun
from milbench.pipeline.specs import RunSpec
from milbench.storage import content_key
from milbench.study.plan import Configuration, Plan
from milbench.study.schema import Study

PACKAGES = ("milbench", "torch", "timm", "numpy", "ray", "mlflow", "openslide-python")


def slide_rows(plan: Plan) -> list[dict[str, Any]]:
    inventory, rows = plan.inventory, []
    for features in plan.feature_sets:
        usable = features.usable()
        for name, source in features.slides.items():
            row: dict[str, Any] = features.names | {"slide_id": name, "split": features.split}
            row |= {"status": source.status, "reason": source.reason, "digest": source.digest}
            failure = (
                inventory.failures.get(features.key(source)) if name in usable else features.failure
            )
            if failure and source.status == "ok":
                row |= {"status": "failed", "reason": failure}
            elif name in usable and (header := inventory.header(key := features.bag_key(source))):
                path = inventory.output.relative(inventory.output.features(key))
                row |= {"mpp": header.mpp, "tiles": header.tiles, "features": path}
            rows.append(row)
    return rows


def manifest_of(plan: Plan, groups: list[Group], distances: list[DistancesEntry]) -> Manifest:
    study = plan.study
    datasets = {
        name: DatasetEntry(
            each.cohort.classes,
            each.cohort.positive,
            {
                slide: (patient, label, site)
                for slide, patient, label, site in each.cohort.slides.rows()
            },
            each.splits,
            each.external_for,
            each.subset_of,
        )
        for name, each in plan.datasets.items()
    }
    return Manifest(
        name=study.name,
        experiment=study.mlflow.experiment or study.name,
        tracking_server=study.mlflow.uri and without_password(study.mlflow.uri),
        datasets=datasets,
        slides=slide_rows(plan),
        configurations=[_configuration(group, datasets) for group in groups],
        distances=distances,
        primary=study.analysis.metric,
        baselines=study.analysis.baselines,
        search_objective=study.search.settings.objective,
        search_budget=study.search.settings.trials,
        notices=plan.notices,
        settings=_study_settings(study),
        versions={"python": python_version()} | {name: version(name) for name in PACKAGES},
    )


def _study_settings(study: Study) -> dict[str, str]:
    assert study.splits is not None
    scheme = next(name for name, kind in SCHEMES.items() if isinstance(study.splits, kind))
    settings = {"seed": str(study.seed), "splits.scheme": scheme}
    settings |= _flat("splits", asdict(study.splits))
    if study.encoders:
        settings |= _flat("tiling", usual := asdict(study.tiling))
        for name, tiling in study.tilings.items():
            own = {key: value for key, value in asdict(tiling).items() if value != usual[key]}
            settings |= _flat(f"{name}.tiling", own)
    if study.search.has_ranges:
        search = vars(study.search.settings)
        settings |= _flat("search", {key: search[key] for key in ("trials", "objective", "prune")})
    return settings


def _configuration(group: Group, datasets: dict[str, DatasetEntry]) -> ConfigurationEntry:
    configuration = group.configuration
    name = configuration.features.dataset
    dataset = datasets[name]

    identity = configuration.identity

    def entry(run: PlannedRun) -> RunEntry:
        data = run.spec.data
        truth = [dataset.slides[slide][1] for slide in data.test]
        run_id = content_key(
            run.spec.key, name, truth, dataset.positive, identity, run.split, run.seed_index
        )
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

    settings = _method_settings(configuration)
    space = search.space if (search := group.runs[0].search) else {}
    settings |= {name: "tuned" for run in group.runs for name in run.chosen}
    gans = {run.split: run.spec.gan.key for run in group.runs if run.spec.gan}
    runs = list(map(entry, group.runs))
    return ConfigurationEntry(
        configuration.names, settings, runs, space, gans, _versions(group.runs[0].spec)
    )


def _method_settings(configuration: Configuration) -> dict[str, str]:
    model = configuration.model.value
    settings = (
        _flat("model", model.component.options)
        | _flat("augmentation", configuration.augmentation.value.options)
        | _flat("training", asdict(model.training))
    )
    if encoder := configuration.features.encoder:
        spec = encoder.value
        settings |= _flat("encoder", spec.component.options | asdict(spec.shortcuts))
        settings |= _flat("simclr", asdict(spec.simclr) if spec.simclr else {})
    if stain := configuration.features.stain.value:
        settings |= _flat("stain", {"method": stain.name, "reference": stain.reference})
    return settings


def _versions(spec: RunSpec) -> list[tuple[str, int, float]]:
    augmentation, counted = spec.method.augmentation.build(), Counter(spec.data.train.values())
    sizes = [counted[label] for label in range(len(spec.data.classes))]
    if not (isinstance(augmentation, Balancing) and all(sizes)):
        return []
    return list(zip(spec.data.classes, sizes, augmentation.versions_per_slide(sizes), strict=True))


def _flat(prefix: str, values: dict[str, Any]) -> dict[str, str]:
    # A path goes by its file's name, so that nothing stored depends on where it lies.
    return {f"{prefix}.{key}": str(getattr(value, "name", value)) for key, value in values.items()}
