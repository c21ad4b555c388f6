"""One dataset's runs, as the arrays that paired tests take."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from milbench.analysis.jackknife import influence
from milbench.analysis.paired import Sample, assumed_instability
from milbench.analysis.predictions import RunPredictions
from milbench.analysis.results import CONFIGURATION


def configurations_of(runs: pl.DataFrame) -> pl.DataFrame:
    """Each one with its `row` in the samples. They are sorted, so that no order of runs shows."""
    return runs.select(CONFIGURATION).unique().sort(CONFIGURATION).with_row_index("row")


def samples(
    runs: pl.DataFrame,
    predictions: Iterable[RunPredictions],
    metrics: Sequence[str],
    resampled: Sequence[str],
    fixed: bool,
) -> dict[str, Sample]:
    """One for each of `metrics`. Patients are resampled only for those among `resampled`."""
    configurations = configurations_of(runs)
    runs = runs.join(configurations, CONFIGURATION, maintain_order="left")
    splits, split = np.unique_inverse(runs["split"].to_numpy())
    seeds, seed = np.unique_inverse(runs["seed"].to_numpy())
    sizes = runs.group_by("split").agg(pl.col("n_train", "n_test").mean()).sort("split")
    found = influence(
        predictions,
        list(dict.fromkeys(["auc", *resampled])),
        configurations.drop("row").rows(),
        splits.tolist(),
        seeds.tolist(),
    )
    shape = len(configurations), len(splits), len(seeds)

    def sample(metric: str, instability: np.ndarray) -> Sample:
        scores, known = np.full(shape, np.nan), np.zeros(shape, bool)
        scores[runs["row"].to_numpy(), split, seed] = runs[metric].to_numpy()
        zeros = [np.broadcast_to(0.0, (shape[0], shape[2], len(own))) for own in found.patients]
        for column, values in enumerate(found.values.get(metric, ())):
            # A class's only patient cannot be left out. A fixed test set has no other test to
            # fall back on, so there that patient counts as given.
            missing = np.isnan(values)
            known[:, column] = ~missing.all(2) & (fixed | ~missing.any(2))
            values[missing] = 0
        return Sample(
            scores,
            found.values.get(metric, zeros),
            found.patients,
            known,
            instability,
            sizes["n_train"].to_numpy(),
            sizes["n_test"].to_numpy(),
            found.freedom,
            fixed,
        )

    auc = sample("auc", np.ones(shape[0]))
    auc = replace(auc, instability=assumed_instability(auc))
    return {m: auc if m == "auc" else sample(m, auc.instability) for m in metrics}
