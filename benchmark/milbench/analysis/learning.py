"""Signs that a model was not trained well."""

from collections.abc import Sequence

import polars as pl

from milbench.analysis.predictions import named_predictions
from milbench.analysis.results import CONFIGURATION, Results
from milbench.training.classification import OTHER

LEAST_FALL = 0.02
FITTED = 0.25
"""Below this share of its first value, a training loss falls by learning slides by heart."""


def worse_than_guessing(results: Results) -> pl.DataFrame:
    """The configurations whose mean `log_loss` is above the `guess`: that of giving every slide
    the classes' shares in its test part. The worst comes first."""
    known = named_predictions(results).filter(pl.col("label") != OTHER)
    sizes = known.group_by("run_id", "label").len()
    guesses = sizes.group_by("run_id").agg(guess=pl.col("len").entropy())
    # A test part of one class has nothing to guess.
    runs = results.runs.join(guesses.filter(pl.col("guess") > 0), "run_id", maintain_order="left")
    means = runs.group_by(CONFIGURATION, maintain_order=True).agg(
        pl.col("log_loss", "guess").mean()
    )
    worse = means.filter(pl.col("log_loss") > pl.col("guess"))
    return worse.sort("log_loss", descending=True, maintain_order=True)


def still_improving(results: Results) -> pl.DataFrame:
    """The configurations of which most runs were, with whether a `validated` loss shows it."""
    curves = results.curves.join(results.runs.filter(status="ok"), "run_id", maintain_order="left")
    losses = curves.select("train_loss", "val_loss").rows()
    runs = curves.with_columns(
        improving=pl.Series([_improving(*own) for own in losses], dtype=pl.Boolean),
        validated=pl.Series([bool(own) for _, own in losses], dtype=pl.Boolean),
    )
    shares = runs.group_by(CONFIGURATION, maintain_order=True).agg(
        pl.col("improving").mean(), pl.col("validated").any()
    )
    return shares.filter(pl.col("improving") > 0.5).drop("improving")


def _improving(training: Sequence[float] | None, validation: Sequence[float] | None) -> bool:
    """The loss was lowest at the very end, and its last fifth lowered it notably."""
    losses = validation or training or []
    if len(losses) < 2 or (not validation and losses[-1] < FITTED * losses[0]):
        return False
    end, fifth = (max(1, len(losses) // parts) for parts in (20, 5))
    lowest = min(losses[-end:])
    return lowest == min(losses) and lowest < (1 - LEAST_FALL) * min(losses[:-fifth])
