"""The table that a prediction gives, and what users are told of it."""

from itertools import count
from typing import Any

import numpy as np
import polars as pl

from milbench.analysis.decision import Verdict
from milbench.cohort.tables import write_csv
from milbench.errors import some
from milbench.pipeline.applying.choice import Trained
from milbench.pipeline.terminal import Terminal
from milbench.storage import OutputFolder, atomic
from milbench.study.feature_sets import FeatureSet
from milbench.study.inventory import Inventory
from milbench.training.classification import OTHER

ROWS_SHOWN = 12
NOT_FINITE = "the model gave it no finite score. Check its features."


def answer_table(
    trained: Trained,
    features: FeatureSet,
    inventory: Inventory,
    names: list[str],
    verdict: Verdict,
    rule: str,
    failures: dict[str, str],
) -> pl.DataFrame:
    classes = trained.dataset.classes
    key = "patient_id" if trained.dataset.patient_bags else "slide_id"
    is_other, bags = verdict.is_other(rule), features.bags(inventory)
    columns: dict[str, Any] = {
        key: names,
        "prediction": np.array([*classes, OTHER])[np.where(is_other, len(classes), verdict.calls)],
        **{f"p_{name}": verdict.probabilities[:, at] for at, name in enumerate(classes)},
        **verdict.uncertainty,
        "other": pl.Series([None] * len(names) if rule == "none" else is_other, dtype=pl.Boolean),
        "tiles": [getattr(inventory.header(bags[name].key), "tiles", None) for name in names],
    }
    reasons = [
        next((failures[s] for s in slides if s in failures), None)
        for slides in features.groups.values()
    ]
    listed = pl.DataFrame(
        {key: list(features.groups), "reason": pl.Series(reasons, dtype=pl.String)}
    )
    scored = pl.DataFrame(columns).filter(pl.Series(np.isfinite(verdict.probabilities).all(1)))
    failed = pl.col("prediction").is_null()
    status = pl.when(failed).then(pl.lit("failed")).otherwise(pl.lit("ok"))
    reason = pl.coalesce("reason", pl.when(failed).then(pl.lit(NOT_FINITE)))
    joined = listed.join(scored, key, "left", maintain_order="left")
    return joined.select(pl.exclude("reason"), status=status, reason=reason)


def store_answers(folder: OutputFolder, table: pl.DataFrame, terminal: Terminal) -> None:
    """Other answers that the folder holds are set aside, with their heatmaps."""
    with atomic(path := folder.answers) as temporary:
        write_csv(table, temporary)
        if path.exists() and path.read_bytes() != temporary.read_bytes():
            aside = folder.set_aside(map(str, count(1)), (folder.heatmaps, path))
            terminal.say(f"The earlier predictions are now in {aside}")


def slide_failures(sets: dict[str, FeatureSet], inventory: Inventory) -> dict[str, str]:
    return {
        name: reason
        for features in dict.fromkeys(sets.values())
        for name, source in features.slides.items()
        if (reason := source.reason or inventory.failures.get(features.key(source)))
    }


def seen_in_training(trained: Trained, features: FeatureSet) -> list[str]:
    dataset, splits = trained.configuration.names["dataset"], trained.dataset.splits
    seen = {
        s
        for run, _ in trained.runs
        for s, part in splits.get(run.split, {}).items()
        if part != "test"
    }
    external = trained.configuration.training["other_from"] == "external"
    others = trained.dataset.others if external else []
    digests = {
        row["digest"]
        for row in trained.manifest.slides
        if row["dataset"] in others or (row["dataset"] == dataset and row["slide_id"] in seen)
    }
    if names := [name for name, s in features.slides.items() if s.digest and s.digest in digests]:
        return [f"These models were fitted on {some(names, 3)}, so those scores are no test."]
    return []


def show_answers(table: pl.DataFrame, trained: Trained, terminal: Terminal) -> None:
    shown = [
        table.columns[0],
        "prediction",
        *(f"p_{c}" for c in trained.dataset.classes[:8]),
        "entropy",
    ]
    rows = table.filter(status="ok").select(shown).head(ROWS_SHOWN).rows()
    terminal.table(shown, ([*row[:2], *(f"{value:.3f}" for value in row[2:])] for row in rows))
    if more := max(0, len(table.filter(status="ok")) - ROWS_SHOWN):
        terminal.say(f"and {more:,} more")
