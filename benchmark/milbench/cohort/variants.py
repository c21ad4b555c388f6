"""Datasets made from other datasets, whose features they share."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Annotated, Any

import polars as pl

from milbench.cohort.cohort import NAME_PATIENTS, Cohort, possibly_shared
from milbench.cohort.dataset import Stains, Where
from milbench.cohort.dealing import shuffle_key
from milbench.cohort.labels import class_names, fold_label, listed, spellings, wanted_values
from milbench.cohort.patients import check_one_label_each, in_one_spelling, people
from milbench.cohort.polarity import positive_of
from milbench.cohort.splits import Parts
from milbench.errors import Refusal, some
from milbench.options import Option


@dataclass(frozen=True, kw_only=True)
class Variant:
    of: Annotated[str | list[str], Option("a dataset above this one, or several to unite")]
    where: Where = field(default_factory=dict)
    max_train_per_class: Annotated[int | None, Option("training bags of each class", ge=1)] = None
    max_tiles: Annotated[int | None, Option("tiles per bag, chosen once, for tests too", ge=1)] = (
        None
    )
    stains: Stains = None

    @property
    def parents(self) -> list[str]:
        return [self.of] if isinstance(self.of, str) else list(dict.fromkeys(self.of))

    def __post_init__(self) -> None:
        if not self.parents:
            raise Refusal("`of` must name a dataset.")


def unite(cohorts: dict[str, Cohort]) -> Cohort:
    """Equal patient ids are one patient. Different slides with one id become `dataset/id`."""
    if len({cohort.patient_bags for cohort in cohorts.values()}) > 1:
        raise Refusal("its datasets must all have the same `bags`.")
    for first, second in combinations(cohorts.values(), 2):
        _check_one_id_each(first, second)
    files = {(slide, path) for cohort in cohorts.values() for slide, path in cohort.files.items()}
    uses = Counter(slide for slide, _ in files)
    ids = {
        name: {slide: f"{name}/{slide}" if uses[slide] > 1 else slide for slide in cohort.files}
        for name, cohort in cohorts.items()
    }
    rows = pl.concat(
        cohort.named().with_columns(pl.col("slide_id").replace_strict(ids[name]))
        for name, cohort in cohorts.items()
    )
    alike = spellings(rows["patient_id"])
    labels = pl.Series([fold_label(label) for label in rows["label"]])
    rows = rows.with_columns(in_one_spelling(), in_one_spelling("site"), folded=labels)
    distinct = rows.unique(["slide_id", "patient_id", "folded"], keep="first", maintain_order=True)
    if torn := distinct.filter(pl.col("slide_id").is_duplicated())["slide_id"].unique().to_list():
        raise Refusal(f"its datasets disagree on the patient or label of {some(sorted(torn))}.")

    def column(name: str) -> dict[str, str]:
        return {
            ids[parent][slide]: cell
            for parent, cohort in cohorts.items()
            for slide, cell in cohort.column(name).items()
        }

    def possible_names() -> pl.DataFrame:
        return pl.concat(c.possible_names() for c in cohorts.values() if c.possible_names)

    paths = {ids[n][slide]: path for n, c in cohorts.items() for slide, path in c.files.items()}
    whole = replace(
        next(iter(cohorts.values())),
        files=paths,
        column=column,
        left_out=frozenset().union(*(cohort.left_out for cohort in cohorts.values())),
        hospitals={ids[n][s]: at for n, c in cohorts.items() for s, at in c.hospitals.items()},
        listed_patients=frozenset().union(*(c.listed_patients for c in cohorts.values())),
        assumes_patients=any(cohort.assumes_patients for cohort in cohorts.values()),
        possible_names=possible_names,
    )
    hidden = {name for cohort in cohorts.values() for name in cohort.hidden}
    united = _relabelled(distinct.drop("folded"), whole, hidden)
    if alike:
        united.notices.append(f"Taken for one patient: {listed(alike)}.")
    if united.patient_bags:
        check_one_label_each(united.slides)
    return united


def filtered(cohort: Cohort, where: dict[str, Any]) -> Cohort:
    kept = set(cohort.files)
    for column, given in where.items():
        cells = cohort.column(column)
        wanted = set(wanted_values(column, given, cells.values()))
        kept &= {slide for slide, cell in cells.items() if cell in wanted}
    return _relabelled(cohort.named().filter(pl.col("slide_id").is_in(kept)), cohort, cohort.hidden)


def restricted(parts: Parts, cohort: Cohort, per_class: int | None, salt: str) -> Parts:
    """A parent's split, on the variant's slides. Smaller training parts lie within larger ones."""
    rows = cohort.slides.filter(pl.col("slide_id").is_in(list(parts)))
    bag = "patient_id" if cohort.patient_bags else "slide_id"
    bags = {slide: own for slide, *own in rows.select("slide_id", "label", bag=bag).rows()}
    trained: dict[int, set[str]] = defaultdict(set)
    kept = set()
    for slide in sorted(bags, key=lambda name: shuffle_key(salt, name)):
        label, name = bags[slide]
        if parts[slide] == "train" and (per_class is None or len(trained[label]) < per_class):
            trained[label].add(name)
        if parts[slide] != "train" or name in trained[label]:
            kept.add(slide)
    return {slide: part for slide, part in parts.items() if slide in kept}


def _check_one_id_each(first: Cohort, second: Cohort) -> None:
    both = people(first.slides).join(people(second.slides), "name")
    pairs = both.select("patient_id", "patient_id_right").unique().sort(pl.all()).rows()
    if torn := [f"{a} and {b}" for a, b in pairs if fold_label(a) != fold_label(b)]:
        raise Refusal(
            f"its datasets have different ids for patients whose slides' ids name the same one: "
            f"{some(torn, 5)}. Give them one id, as with `patient_pattern`."
        )
    pairs = possibly_shared(first, second)
    if torn := [f"{a} and {b}" for a, b in pairs if fold_label(a) != fold_label(b)]:
        raise Refusal(
            f"its datasets may share patients, for their ids or another column agree: "
            f"{some(torn, 5)}. To settle it, {NAME_PATIENTS}"
        )


def _relabelled(rows: pl.DataFrame, like: Cohort, hidden: Iterable[str]) -> Cohort:
    """A cohort of rows whose labels are names, with the classes that are left."""
    names = class_names(rows["label"])
    if len(names) < 2:
        raise Refusal(f"it needs two classes, but has {some(names.values()) or 'no slides'}.")
    order, hidden = list(names), set(map(fold_label, hidden))
    learned = [folded for folded in order if folded not in hidden]
    if len(learned) < 2:
        raise Refusal("`hidden` must leave at least two classes.")
    named = None if like.positive is None else fold_label(like.learned[like.positive])
    labels = pl.Series([order.index(fold_label(label)) for label in rows["label"]])
    slides = rows.with_columns(label=labels).sort("slide_id")
    files = {slide: like.files[slide] for slide in slides["slide_id"]}
    positive = None
    if len(learned) == 2:
        positive = learned.index(named) if named in learned else positive_of(learned)
    return replace(
        like,
        slides=slides,
        files=files,
        classes=list(names.values()),
        positive=positive,
        hospitals={slide: at for slide, at in like.hospitals.items() if slide in files},
        hidden=frozenset(name for folded, name in names.items() if folded in hidden),
        notices=[],
        column=lambda name: {s: cell for s, cell in like.column(name).items() if s in files},
    )
