"""Turns each entry of `datasets` into slides, their files and their splits."""

from collections import defaultdict
from dataclasses import dataclass

from milbench.analysis.sites import site_by_label, site_warning
from milbench.cohort import variants
from milbench.cohort.cohort import Cohort, load_cohort
from milbench.cohort.dataset import Dataset
from milbench.cohort.splits import Parts, check_splits, make_splits
from milbench.cohort.variants import Variant
from milbench.errors import Problems, Refusal, count, some, suggest
from milbench.slides.tiling import Recipe
from milbench.study.inventory import Inventory, Source
from milbench.study.schema import Study

LACKS = {
    "coordinates": "tile coordinates are needed and the features have none",
    "grid": "a grid is needed and the tiles' coordinates do not lie on one",
}


@dataclass(frozen=True)
class Prepared:
    cohort: Cohort
    sources: dict[str, Source]
    splits: dict[str, dict[str, str]]
    stains: list[str] | None
    max_tiles: int | None = None
    external_for: str | None = None
    subset_of: str | None = None
    """The dataset from which this one differs only in having fewer training slides."""

    @property
    def ready_made(self) -> bool:
        return next(iter(self.sources.values())).recipe is None

    def lacking(self, needs: frozenset[str]) -> str | None:
        """Why these slides cannot serve a method that needs their tiles' positions."""
        for need, reason in LACKS.items():
            for name, source in self.sources.items() if need in needs else ():
                if source.recipe and source.recipe.tiling.random and need == "grid":
                    return "a grid of tiles is needed, and `tiling.random` makes none"
                if source.shape and need not in source.shape.offers:
                    return f"{reason} ({name}, for one)"
        return None

    @property
    def width(self) -> int | None:
        return next((s.shape.width for s in self.sources.values() if s.shape), None)

    def notices(self) -> list[str]:
        cohort = self.cohort
        found = [*cohort.notices, site_warning(site_by_label(cohort.named(), cohort.classes))]
        used = {slide for parts in self.splits.values() for slide in parts}
        if (unused := sorted(cohort.files.keys() - used)) and not self.subset_of:
            found.append(f"In no split: {count(len(unused), 'slide')} ({some(unused, 5)}).")
        return [notice for notice in found if notice]


def prepare_datasets(study: Study, inventory: Inventory, problems: Problems) -> dict[str, Prepared]:
    """Those that have no problem, external ones last."""
    prepared: dict[str, Prepared] = {}
    external = [n for n, d in study.datasets.items() if isinstance(d, Dataset) and d.external_for]
    order = [name for name in study.datasets if name not in external]
    for name in order + external:
        dataset = study.datasets[name]
        needed = dataset.parents if isinstance(dataset, Variant) else [dataset.external_for]
        allowed = order if name in external else order[: order.index(name)]
        with problems.gather(f"dataset {name}"):
            for other in filter(None, needed):
                if other not in allowed:
                    place = "" if name in external else ", above this one"
                    hint = suggest(other, allowed) if allowed else ""
                    raise Refusal(f"'{other}' must be a dataset that is trained on{place}. {hint}")
            if not set(filter(None, needed)) <= prepared.keys():
                continue  # that one has been refused already
            if isinstance(dataset, Variant):
                prepared[name] = _variant(study, name, dataset, prepared)
            else:
                prepared[name] = _dataset(study, name, dataset, inventory, prepared)
            _check_files(prepared[name])
    return prepared


def _dataset(
    study: Study, name: str, dataset: Dataset, inventory: Inventory, earlier: dict[str, Prepared]
) -> Prepared:
    training = earlier.get(dataset.external_for or "")
    cohort = load_cohort(dataset, training.cohort if training else None)
    recipe = Recipe(study.tilings[name], dataset.mpp, study.seed) if dataset.slides else None
    sources = dict(zip(cohort.files, inventory.survey(cohort.files.values(), recipe), strict=True))
    if training is None:
        return Prepared(cohort, sources, _splits(study, name, cohort), dataset.stains)
    splits = dict.fromkeys(training.splits, dict.fromkeys(cohort.files, "test"))
    found = Prepared(
        cohort, sources, splits, training.stains, training.max_tiles, dataset.external_for
    )
    if (found.ready_made, found.width) != (training.ready_made, training.width):
        raise Refusal(
            f"it must come in the same form as {dataset.external_for}: both as slides, or both as "
            "features of one encoder."
        )
    return found


def _variant(study: Study, name: str, variant: Variant, earlier: dict[str, Prepared]) -> Prepared:
    parents = [earlier[parent] for parent in variant.parents]
    if len({(parent.ready_made, parent.max_tiles) for parent in parents}) > 1:
        raise Refusal(
            "its datasets must all be slides or all be features, with the same max_tiles."
        )
    cohort, splits = parents[0].cohort, parents[0].splits
    if len(parents) > 1:
        cohort = variants.unite({parent: earlier[parent].cohort for parent in variant.parents})
        splits = _splits(study, name, cohort)
    cohort = variants.filtered(cohort, variant.where)
    per_class = variant.max_train_per_class
    splits = {
        split: variants.restricted(parts, cohort, per_class, f"{study.seed} subset {split}")
        for split, parts in splits.items()
    }
    check_splits(splits, cohort, wants_validation=False)
    by_path = {source.path: source for parent in parents for source in parent.sources.values()}
    only_smaller = per_class and len(parents) == 1 and not (variant.where or variant.max_tiles)
    return Prepared(
        cohort,
        {slide: by_path[path] for slide, path in cohort.files.items()},
        splits,
        variant.stains or parents[0].stains,
        min(filter(None, (variant.max_tiles, parents[0].max_tiles)), default=None),
        subset_of=(parents[0].subset_of or variant.parents[0]) if only_smaller else None,
    )


def _splits(study: Study, name: str, cohort: Cohort) -> dict[str, Parts]:
    return make_splits(study.splits, name, cohort, study.seed) if study.splits else {}


def _check_files(dataset: Prepared) -> None:
    sources = dataset.sources
    if all(source.status != "ok" for source in sources.values()):
        name, first = next(iter(sources.items()))
        raise Refusal(f"none of its files can be used. The first, {name}: {first.reason}")
    widths = defaultdict(list)
    for source in sources.values():
        if source.shape:
            widths[source.shape.width].append(source.path.name)
    if len(widths) > 1:
        found = "; ".join(f"{width} in {some(names, 3)}" for width, names in widths.items())
        raise Refusal(f"its features differ in width: {found}. Use one encoder's files only.")
