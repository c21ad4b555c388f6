"""What can be read from the predictions themselves: curves, confusions, and hard slides."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from milbench.analysis.results import CONFIGURATION, Results
from milbench.training.classification import BY_PATIENT, OTHER, RULES, Scored

CURVE_GRID = np.linspace(0, 1, 101)
MOST_CELLS = 2_000_000
"""Rows of weights × cases × classes that are scored at a time."""


class RunPredictions(NamedTuple):
    configuration: tuple[str, ...]
    split: str
    seed: int
    patients: np.ndarray
    scored: Scored


def named_predictions(results: Results) -> pl.DataFrame:
    """Predictions, with the configuration and split of their run."""
    runs = results.runs.select(
        "run_id", *CONFIGURATION, "split", "seed", "thresholds", "other_rule"
    )
    return results.predictions.join(runs, "run_id", maintain_order="left")


def as_scored(rows: pl.DataFrame, results: Results, dataset: str) -> Scored:
    classes, positive = (results.dataset(dataset)[key] for key in ("classes", "positive"))
    index = {OTHER: len(classes)} | {name: label for label, name in enumerate(classes)}
    labels = rows["label"].replace_strict(index).to_numpy()
    probabilities = np.column_stack([rows[f"p_{name}"] for name in classes])
    return Scored(labels, probabilities, classes, positive)


def each_run(results: Results) -> Iterator[RunPredictions]:
    """Each dataset's columns are converted once, since a study may have many thousand runs."""
    for (dataset,), runs in results.runs.group_by("dataset", maintain_order=True):
        places = runs.select("run_id").with_row_index("place")
        rows = results.predictions.drop("slide_id", "prediction")
        rows = rows.join(places, "run_id", maintain_order="right_left")
        if rows.is_empty():
            continue
        whole, patients = as_scored(rows, results, str(dataset)), rows["patient_id"].to_numpy()
        doubts = {r: rows[f"doubt_{r}"].to_numpy() for r in RULES if f"doubt_{r}" in rows}
        edges = rows["place"].to_numpy().searchsorted(np.arange(len(runs) + 1))
        details = runs.select("split", "seed", "thresholds", "other_rule", *CONFIGURATION).rows()
        for own, run in zip(map(slice, edges, edges[1:]), details, strict=True):
            split, seed, thresholds, rule, *configuration = run
            if own.start < own.stop:
                scored = replace(
                    whole,
                    labels=whole.labels[own],
                    probabilities=whole.probabilities[own],
                    thresholds=np.array(thresholds),
                    doubts={r: d[own] for r, d in doubts.items() if not np.isnan(d[own]).all()},
                    rule=rule,
                )
                yield RunPredictions(tuple(configuration), split, seed, patients[own], scored)


def reweighted(
    scored: Scored, patients: np.ndarray, weights: np.ndarray, metrics: Sequence[str]
) -> np.ndarray:
    """Metric × row of `weights`, which says how often each slide counts."""
    step = max(1, MOST_CELLS // scored.probabilities.size)
    by_patient = any(metric.startswith(BY_PATIENT) for metric in metrics)
    found = np.empty((len(metrics), len(weights)))
    for start in range(0, len(weights), step):
        slides = replace(scored, weights=weights[start : start + step].astype(float))
        merged = slides.by_patient(patients) if by_patient else slides
        for row, metric in enumerate(metrics):
            cases = merged if metric.startswith(BY_PATIENT) else slides
            found[row, start : start + step] = cases.metric(metric.removeprefix(BY_PATIENT))
    return found


def mean_curves(results: Results) -> tuple[np.ndarray, np.ndarray] | None:
    """ROC and precision-recall curves on CURVE_GRID, averaged over runs and, if many, classes."""
    rocs, precisions = [], []
    for run in each_run(results):
        for (true,), (false,) in run.scored.known.rankings if len(run.scored.known.labels) else ():
            if true[-1] and false[-1]:
                recall = true / true[-1]
                rocs.append(np.interp(CURVE_GRID, np.r_[0, false / false[-1]], np.r_[0, recall]))
                reached = np.searchsorted(recall, CURVE_GRID.clip(1e-9) - 1e-12)
                precisions.append((true / (true + false))[reached])
    return (np.mean(rocs, 0), np.mean(precisions, 0)) if rocs else None


def confusions(results: Results) -> pl.DataFrame:
    """How many predictions gave each label each answer, and what share of the label that is."""
    by = [*CONFIGURATION, "label"]
    counts = named_predictions(results).group_by(*by, "prediction").len("predictions")
    share = pl.col("predictions") / pl.col("predictions").sum().over(by)
    return counts.with_columns(share=share).sort(*by, "prediction")


def wrong_slides(results: Results) -> pl.DataFrame:
    """The slides that some run got wrong, from the lowest mean probability of their label on.

    Other has no probability, so its slides come last.
    """
    rows, slide = named_predictions(results), ["dataset", "slide_id", "patient_id", "label"]
    means = rows.group_by(slide).agg(pl.col("^p_.*$").mean()).unpivot(index=slide)
    means = means.select(*slide, "value", prediction=pl.col("variable").str.strip_prefix("p_"))
    of_label = means.filter(pl.col("prediction") == pl.col("label"))
    answers = (
        rows.group_by(*slide, "prediction")
        .len()
        .with_columns(predictions=pl.col("len").sum().over(slide))
        .filter(pl.col("prediction") != pl.col("label"))
        .join(means, [*slide, "prediction"], "left")
        .sort("len", "value", "prediction", descending=True, nulls_last=True)
    )
    found = answers.group_by(*slide, "predictions").agg(
        wrong=pl.col("len").sum(),
        usually_called=pl.col("prediction").first(),
        p_called=pl.col("value").first(),
    )
    return found.join(of_label.select(*slide, p_label="value"), slide, "left").sort(
        "p_label", "wrong", "slide_id", descending=[False, True, False], nulls_last=True
    )
