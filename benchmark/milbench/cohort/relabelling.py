"""Merges the spellings of a label, and applies `label_map`."""

import polars as pl

from milbench.cohort.dataset import Dataset
from milbench.cohort.labels import (
    case_may_matter,
    class_names,
    classes_in,
    fold_label,
    listed,
    spellings,
)
from milbench.cohort.tables import mapped
from milbench.errors import Refusal, count, some


def by_spelling(rows: pl.DataFrame, dataset: Dataset, notices: list[str]) -> pl.DataFrame:
    """Labels that differ only in case are one class, unless `label_map` lists them one by one."""
    labels = rows.filter("has_label")["label"]
    keys = [str(label) for label in dataset.label_map or ()]
    decided = {fold_label(ways[0]) for ways in spellings(keys)}
    alike = [ways for ways in spellings(labels) if fold_label(ways[0]) not in decided]
    one_class = len(class_names(labels)) == 1 and not (dataset.serves or keys)
    if doubtful := [ways for ways in alike if one_class or case_may_matter(ways)]:
        raise Refusal(
            f"these labels differ only in how they are written, and may be different classes: "
            f"{listed(doubtful)}. Write each class in one way, or give each spelling its class "
            "in `label_map`, as in `{AA: dominant, Aa: mixed, aa: recessive}`."
        )
    if alike:
        notices.append(f"Taken for one label: {listed(alike)}.")
    targets = {str(to) for to in (dataset.label_map or {}).values()}
    if doubtful := list(filter(case_may_matter, spellings(targets))):
        raise Refusal(
            f"the classes of `label_map` must differ in more than case: {listed(doubtful)}."
        )
    return rows.with_columns(folded=mapped("label", dataset.label_key))


def relabelled(
    rows: pl.DataFrame, classes: dict[str, str | int | None], source: str, notices: list[str]
) -> pl.DataFrame:
    lacking = rows.filter("has_label", ~pl.col("folded").is_in(list(classes)))
    if unmapped := list(class_names(lacking["label"]).values()):
        raise Refusal(
            f"{source} lacks {some(unmapped)}. Give each a class, or null to leave it out."
        )
    unwanted = pl.col("folded").is_in([label for label, to in classes.items() if to is None])
    if dropped := len(rows.filter(unwanted)):
        notices.append(f"Left out by {source}: {count(dropped, 'slide')}.")
    names = {label: str(to) for label, to in classes.items()}
    targets = classes_in(names.values())
    labelled = [label for label, name in names.items() if fold_label(name) in targets]
    renamed = rows.filter(~unwanted).with_columns(
        label=pl.col("folded").replace(names), has_label=pl.col("folded").is_in(labelled)
    )
    return renamed.with_columns(folded=mapped("label", fold_label))
