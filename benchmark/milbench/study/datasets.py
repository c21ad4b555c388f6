"""Turns each entry of `datasets` into slides, their files and their splits."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from milbench.cohort import variants
from milbench.cohort.cohort import Cohort, load_cohort
from milbench.cohort.dataset import Dataset
from milbench.cohort.patients import shared_patients
from milbench.cohort.splits import Parts, check_splits, make_splits
from milbench.cohort.variants import Variant
from milbench.errors import Problems, Refusal, some, suggest
from milbench.features.weights import TimmSettings, named_encoder
from milbench.study.intake import Intake, Reading, find_outlines, resolutions, unread_notices
from milbench.study.inventory import Inventory
from milbench.study.prepared import Prepared
from milbench.study.schema import Study
from milbench.study.types import Typed, classify


def prepare_datasets(study: Study, inventory: Inventory, problems: Problems) -> dict[str, Prepared]:
    """Those that have no problem, with those that serve another last."""
    prepared: dict[str, Prepared] = {}
    serving = [n for n, d in study.datasets.items() if isinstance(d, Dataset) and d.serves]
    order = [name for name in study.datasets if name not in serving]
    for name in order + serving:
        dataset = study.datasets[name]
        needed = dataset.parents if isinstance(dataset, Variant) else [dataset.serves]
        allowed = order if name in serving else order[: order.index(name)]
        with problems.gather(f"dataset {name}"):
            for other in filter(None, needed):
                if other not in allowed:
                    place = "" if name in serving else ", above this one"
                    hint = suggest(other, allowed) if allowed else ""
                    raise Refusal(f"'{other}' must be a dataset that is trained on{place}. {hint}")
            if not set(filter(None, needed)) <= prepared.keys():
                continue  # that one has been refused already
            if isinstance(dataset, Variant):
                found = _variant(study, name, dataset, prepared)
            else:
                found = _dataset(study, name, dataset, inventory, prepared)
            _check_files(found)
            _check_trainable(found)
            _check_untrained(found, prepared)
            prepared[name] = found
    return {name: _with_hidden_only_tested(each) for name, each in prepared.items()}


def _dataset(
    study: Study, name: str, dataset: Dataset, inventory: Inventory, earlier: dict[str, Prepared]
) -> Prepared:
    training = earlier.get(dataset.serves or "")
    cohort = load_cohort(dataset, training.cohort if training else None)
    cells = _subgroup_cells(dataset, cohort)
    found = replace(_surveyed(study, name, dataset, cohort, inventory), subgroups=cells)
    if training is None:
        return replace(found, splits=_splits(study, name, cohort))
    if (found.ready_made, found.width) != (training.ready_made, training.width):
        raise Refusal(
            f"it must come in the same form as {dataset.serves}: both as slides, or both as "
            "features of one encoder."
        )
    _check_files(replace(found, sources=training.sources | found.sources))
    found = replace(found, stains=training.stains, max_tiles=training.max_tiles)
    if dataset.other_for:
        return replace(found, other_for=dataset.other_for, splits={s: {} for s in training.splits})
    if dataset.hidden:
        raise Refusal(f"an external set takes `hidden` from {dataset.external_for}.")
    splits = dict.fromkeys(training.splits, dict.fromkeys(cohort.files, "test"))
    return replace(found, external_for=dataset.external_for, splits=splits)


def _subgroup_cells(dataset: Dataset, cohort: Cohort) -> dict[str, dict[str, str]]:
    problems, cells = Problems(), {}
    for column in dataset.subgroups or ():
        with problems.gather("subgroups"):
            cells[column] = cohort.column(column)
    problems.refuse_if_any()
    return cells


def _surveyed(
    study: Study, name: str, dataset: Dataset, cohort: Cohort, inventory: Inventory
) -> Prepared:
    types = {
        kind: Reading(study.type_tilings[name][kind], own.mpp)
        for kind, own in (dataset.types or {}).items()
    }
    usual = Reading(study.tilings[name] if dataset.slides else None, dataset.mpp)
    intake, columns = Intake(usual, types, study.seed, dataset.regions), dataset.columns
    typed = Typed(intake.named_types(cohort.column(columns.type)) if columns.type else {})
    if dataset.type_classifier:
        encoder = named_encoder(dataset.type_classifier, TimmSettings(), study.digests)
        typed = classify(typed.types, cohort.files, encoder, study.digests)
    if types and (blank := sorted(cohort.files.keys() - typed.types.keys())):
        raise Refusal(
            f"the column '{columns.type}' is blank for {some(blank, 5)}. Fill it in, or let the "
            "thumbnails decide with `type_classifier: resnet18.tv_in1k`."
        )
    mpp = resolutions(cohort.column(columns.mpp)) if columns.mpp else {}
    drawn = dataset.regions
    outlines = find_outlines(drawn, set(cohort.files), study.digests) if drawn else {}
    cohort = replace(cohort, notices=[*cohort.notices, *unread_notices(drawn, set(cohort.files))])
    wanted = (
        intake.wanted(path, typed.types.get(slide), mpp.get(slide), outlines.get(slide))
        for slide, path in cohort.files.items()
    )
    sources = dict(zip(cohort.files, inventory.survey(wanted), strict=True))
    return Prepared(cohort, sources, {}, dataset.stains, intake, typed, outlines, columns=columns)


def _variant(study: Study, name: str, variant: Variant, earlier: dict[str, Prepared]) -> Prepared:
    parents = [earlier[parent] for parent in variant.parents]
    if len({(parent.ready_made, parent.max_tiles) for parent in parents}) > 1:
        raise Refusal(
            "its datasets must all be slides or all be features, with the same max_tiles."
        )
    first = parents[0]
    cohort, splits = first.cohort, first.splits
    if len(parents) > 1:
        cohort = variants.unite({parent: earlier[parent].cohort for parent in variant.parents})
        splits = _splits(study, name, cohort)
    repairs = cohort.notices if len(parents) > 1 else []
    cohort = replace(variants.filtered(cohort, variant.where), notices=repairs)
    per_class = variant.max_train_per_class
    splits = {
        split: variants.restricted(parts, cohort, per_class, f"{study.seed} subset {split}")
        for split, parts in splits.items()
    }
    check_splits(splits, cohort, wants_validation=False)

    def inherited(tables: list[dict[str, Any]]) -> dict[str, Any]:
        """A union may rename a slide, but not its file."""
        by_path = {
            parent.cohort.files[slide]: value
            for parent, table in zip(parents, tables, strict=True)
            for slide, value in table.items()
        }
        return {slide: by_path[path] for slide, path in cohort.files.items() if path in by_path}

    intakes = [parent.intake and parent.intake.portable() for parent in parents]
    only_smaller = per_class and len(parents) == 1 and not (variant.where or variant.max_tiles)
    return Prepared(
        cohort,
        inherited([parent.sources for parent in parents]),
        splits,
        variant.stains or first.stains,
        first.intake if intakes.count(intakes[0]) == len(intakes) else None,
        replace(
            first.typed, types=inherited([p.typed.types for p in parents]), unseen=[], notices=[]
        ),
        inherited([parent.outlines for parent in parents]),
        min(filter(None, (variant.max_tiles, first.max_tiles)), default=None),
        columns=first.columns,
        subset_of=(first.subset_of or variant.parents[0]) if only_smaller else None,
        subgroups={
            column: inherited([parent.subgroups.get(column, {}) for parent in parents])
            for column in dict.fromkeys(name for parent in parents for name in parent.subgroups)
        },
    )


def _splits(study: Study, name: str, cohort: Cohort) -> dict[str, Parts]:
    scheme = study.schemes[name]
    return make_splits(scheme, name, cohort, study.seed) if scheme else {}


def _with_hidden_only_tested(dataset: Prepared) -> Prepared:
    if not dataset.cohort.hidden:
        return dataset
    labels, other = dataset.labels, len(dataset.classes)
    splits = {
        split: {
            slide: part for slide, part in parts.items() if part == "test" or labels[slide] < other
        }
        for split, parts in dataset.splits.items()
    }
    return replace(dataset, splits=splits)


def _check_trainable(dataset: Prepared) -> None:
    failed = {name: s.reason for name, s in dataset.sources.items() if s.status != "ok"}
    if not failed or not dataset.splits or dataset.external_for or dataset.other_for:
        return
    for parts in dataset.splits.values():
        trained = {
            dataset.labels[s] for s, part in parts.items() if part == "train" and s not in failed
        }
        if trained >= set(range(len(dataset.classes))):
            return
    reasons = [f"{name}: {reason}" for name, reason in list(failed.items())[:12]]
    raise Refusal(
        f"without its {len(failed)} unusable files, no split trains on every class.", *reasons
    )


def _check_untrained(dataset: Prepared, earlier: dict[str, Prepared]) -> None:
    """An external set's patients must not reach its models as examples of Other."""
    for name, other in earlier.items():
        pairs = {(dataset.external_for, other.other_for), (dataset.other_for, other.external_for)}
        opposed = any(first and first == second for first, second in pairs)
        if opposed and (shared := shared_patients(dataset.cohort.slides, other.cohort.slides)):
            raise Refusal(
                f"it shares patients with {name}, and one set is trained on where the other is "
                f"tested on: {some(shared)}. Remove them from one."
            )


def _check_files(dataset: Prepared) -> None:
    sources = dataset.sources
    if all(source.status != "ok" for source in sources.values()):
        name, first = next(iter(sources.items()))
        raise Refusal(f"none of its files can be used. The first, {name}: {first.reason}")
    for what in ("width", "encoder"):
        kinds = defaultdict(list)
        for source in sources.values():
            if value := source.shape and getattr(source.shape, what):
                kinds[value].append(source.path.name)
        if len(kinds) > 1:
            found = "; ".join(f"{value} in {some(names, 3)}" for value, names in kinds.items())
            raise Refusal(f"its features differ in {what}: {found}. Use one encoder's files only.")
