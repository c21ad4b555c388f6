"""Puts a plan into plain values: for `slides.csv` and the manifest."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from importlib.metadata import version
from platform import python_version
from typing import Any

from pydantic_core import to_jsonable_python

from milbench.augment.balancing import Balancing
from milbench.cohort.labels import fold_label
from milbench.cohort.splits import SCHEMES
from milbench.cohort.subgroups import subgroups
from milbench.pipeline import cards
from milbench.pipeline.distances import measure_distances
from milbench.pipeline.manifest import (
    ConfigurationEntry,
    DatasetEntry,
    Fitted,
    Manifest,
    RunEntry,
    without_password,
)
from milbench.pipeline.maps import map_slides
from milbench.pipeline.runs import Group, PlannedRun
from milbench.pipeline.specs import RunSpec
from milbench.storage import OutputFolder, content_key, keyed
from milbench.study.feature_sets import FeatureSet
from milbench.study.plan import Configuration, Plan
from milbench.study.prepared import Prepared
from milbench.study.schema import Study

PACKAGES = (
    "milbench",
    "torch",
    "timm",
    "numpy",
    "scipy",
    "scikit-learn",
    "ray",
    "mlflow",
    "openslide-python",
)


def slide_rows(plan: Plan) -> list[dict[str, Any]]:
    inventory, output, rows = plan.inventory, plan.study.output, []
    for features in plan.feature_sets:
        usable, types = features.usable(), plan.datasets[features.dataset].typed.types
        bags = {
            s: (name, bag.key) for name, bag in features.bags(inventory).items() for s in bag.slides
        }
        for name, source in features.slides.items():
            row: dict[str, Any] = features.names | {"slide_id": name, "split": features.split}
            row |= {"status": source.status, "reason": source.reason, "digest": source.digest}
            row |= {"type": types.get(name), "slide_mpp": source.mpp, "mpp_from": source.mpp_from}
            row["file"] = os.path.relpath(source.path, output.root)
            tiled = source.tiles is not None
            row["thumbnail"] = (
                output.relative(output.thumbnail(source.tiles_key)) if tiled else None
            )
            failure = (
                inventory.failures.get(features.key(source)) if name in usable else features.failure
            )
            if failure and source.status == "ok":
                row |= {"status": "failed", "reason": failure}
            elif name in usable and (header := inventory.header(key := features.bag_key(source))):
                bag, bag_key = bags.get(name, ("", None))  # the splits may leave it out of its bag
                row |= {"mpp": header.mpp, "tiles": header.tiles, "damaged": header.damaged}
                row["features"] = output.relative(output.features(key))
                row["bag"] = bag_key and output.relative(output.features(bag_key))
                if bag in features.tumour:
                    row["tumour"] = output.relative(output.tumour(features.tumour[bag]))
            rows.append(row)
    return rows


def manifest_of(plan: Plan, groups: list[Group]) -> Manifest:
    study = plan.study
    datasets = {n: _dataset(plan, n) for n, each in plan.datasets.items() if not each.other_for}
    fitted = cache(partial(_fitted, plan))
    return Manifest(
        name=study.name,
        seed=study.seed,
        experiment=study.mlflow.experiment or study.name,
        tracking_server=study.mlflow.uri and without_password(study.mlflow.uri),
        datasets=datasets,
        slides=slide_rows(plan),
        configurations=[_configuration(group, datasets, fitted, study.output) for group in groups],
        distances=list(measure_distances(plan)) if study.analysis.distances else [],
        maps=list(map_slides(plan)),
        primary=study.analysis.metric,
        baselines=study.analysis.baselines,
        margin=study.analysis.margin,
        search_objective=study.search.settings.objective,
        search_budget=study.search.settings.trials,
        notices=plan.notices,
        settings=_study_settings(study),
        device="cpu" if study.resources.device == "cpu" else "auto",
        versions={"python": python_version()} | {name: version(name) for name in PACKAGES},
    )


def _dataset(plan: Plan, name: str) -> DatasetEntry:
    each = plan.datasets[name]
    rows, typed, classifier = each.cohort.slides.rows(), each.typed, None
    if typed.encoder and typed.classifier:
        classifier = cards.encoder_card(typed.encoder, plan.study.output), typed.classifier
    return DatasetEntry(
        each.classes,
        each.cohort.positive,
        {slide: (patient, each.labels[slide], site) for slide, patient, _, site in rows},
        each.splits,
        each.external_for,
        each.subset_of,
        each.cohort.patient_bags,
        each.max_tiles,
        typed.types,
        {role: column for role, column in asdict(each.columns).items() if column},
        _intake(each),
        classifier,
        [other for other, dataset in plan.datasets.items() if dataset.other_for == name],
        encoder_intakes={label: _intake(own[name]) for label, own in plan.retiled.items()},
        subgroups=_subgroups(each),
    )


def _subgroups(dataset: Prepared) -> dict[str, dict[str, list[str]]]:
    slides = dataset.cohort.slides
    patients = dict(slides.select("slide_id", "patient_id").rows())
    sites = {slide: fold_label(site or "") for slide, site in slides["slide_id", "site"].rows()}
    return {
        column: subgroups(
            cells, patients, codes=all(fold_label(cells[s]) == sites[s] for s in cells)
        )
        for column, cells in dataset.subgroups.items()
    }


def _intake(dataset: Prepared) -> dict[str, Any] | None:
    return to_jsonable_python(dataset.intake and dataset.intake.portable())


def _fitted(plan: Plan, features: FeatureSet) -> Fitted:
    headers = list(
        filter(None, map(plan.inventory.header, features.stored(plan.inventory).values()))
    )
    name = next((header.encoder for header in headers if header.encoder), None)
    made_by = sorted({header.made_by for header in headers if header.made_by})
    return Fitted(features.encoder_key, features.reference, name, made_by)


def _study_settings(study: Study) -> dict[str, str]:
    settings = {"seed": str(study.seed)}
    schemes = {f"{name}.splits": own for name, own in study.schemes.items() if own != study.splits}
    for prefix, scheme in ({"splits": study.splits} | schemes).items():
        assert scheme is not None
        name = next(name for name, kind in SCHEMES.items() if isinstance(scheme, kind))
        settings |= _flat(prefix, {"scheme": name} | asdict(scheme))
    if study.encoders:
        settings |= _flat("tiling", usual := asdict(study.tiled.usual))
        of_encoders = {label: each.usual for label, each in study.encoder_tilings.items()}
        for name, tiling in (of_encoders | study.tilings).items():
            own = {key: value for key, value in asdict(tiling).items() if value != usual[key]}
            settings |= _flat(f"{name}.tiling", own)
    if study.search.has_ranges:
        search = vars(study.search.settings)
        settings |= _flat("search", {key: search[key] for key in ("trials", "objective", "prune")})
    return settings


def _configuration(
    group: Group,
    datasets: dict[str, DatasetEntry],
    fitted: Callable[[FeatureSet], Fitted],
    output: OutputFolder,
) -> ConfigurationEntry:
    configuration = group.configuration
    name = configuration.features.dataset
    dataset = datasets[name]

    identity = configuration.identity

    def entry(run: PlannedRun) -> RunEntry:
        data = run.spec.data
        truth = [dataset.case(bag)[1] for bag in data.test]
        run_id = content_key(
            run.spec.key, name, truth, dataset.positive, identity, run.split, run.seed_index
        )
        n_train, n_val, n_test = map(len, (data.train, data.val, data.test))
        search = run.search.key if run.search else None
        return RunEntry(
            run_id,
            run.spec.key,
            run.spec.weights_of or run.spec.key,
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
    model, features = configuration.model.value, configuration.features
    augmentation = configuration.augmentation.value
    return ConfigurationEntry(
        configuration.names,
        settings,
        runs,
        space,
        gans,
        _versions(group.runs[0].spec),
        cards.class_card(model.component, output),
        asdict(model.training),
        model.decision,
        cards.encoder_card(features.encoder.value, output) if features.encoder else None,
        features.stain.value.name if features.stain.value else None,
        {split: fitted(own) for split, own in configuration.by_split.items()},
        [each.name for each in (augmentation, *augmentation.options.get("steps", ()))],
    )


def _method_settings(configuration: Configuration) -> dict[str, str]:
    """As in the keys, so that they compare with those of a release that had fewer options."""
    model = configuration.model.value
    settings = (
        _flat("model", model.component.keyed_options)
        | _flat("augmentation", configuration.augmentation.value.keyed_options)
        | _flat("training", keyed(model.training))
        | _flat("decision", keyed(model.decision))
    )
    if encoder := configuration.features.encoder:
        spec = encoder.value
        settings |= _flat("encoder", spec.component.options | keyed(spec.shortcuts))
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
