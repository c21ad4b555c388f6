"""Intervals and tests that allow for the overlap between the training parts of splits."""

import numpy as np
import polars as pl
from scipy import special

SIGNIFICANCE, POWER = 0.05, 0.8
NOTHING = 1e-12
"""A difference or an error below this is rounding."""


def nadeau_bengio(splits: pl.DataFrame, by: list[str]) -> pl.DataFrame:
    """The corrected t-test (Nadeau and Bengio, 2003) on each group's mean `value`.

    `splits` has a row per split, with `value`, `n_train` and `n_test`. The result has `estimate`,
    `splits`, a 95% interval, a two-sided `p` and the standard `error`.
    One split gives neither; nor do several that
    agree exactly, unless on 0, for they show nothing about the spread.
    """
    inflation = 1 / pl.len() + pl.col("n_test").mean() / pl.col("n_train").mean()
    groups = splits.group_by(by, maintain_order=True).agg(
        estimate=pl.col("value").mean(),
        splits=pl.len().cast(pl.Int64),
        error=(inflation * pl.col("value").var()).sqrt(),
    )
    estimate, error = groups["estimate"].to_numpy(), groups["error"].to_numpy()
    found = t_test(estimate, error, groups["splits"].to_numpy() - 1.0)
    return groups.drop("error").with_columns(
        pl.Series(name, values, nan_to_null=True) for name, values in found.items()
    )


def t_test(estimate: np.ndarray, error: np.ndarray, freedom: np.ndarray) -> dict[str, np.ndarray]:
    """`ci_low`, `ci_high`, `p` and `error`. An error of 0 gives NaN, unless the estimate is 0."""
    all_zero = (error < NOTHING) & (np.abs(estimate) < NOTHING)
    error = np.where(error < NOTHING, np.nan, error)
    margin = np.where(all_zero, 0, special.stdtrit(freedom, 1 - SIGNIFICANCE / 2) * error)
    p = np.where(all_zero, 1, 2 * special.stdtr(freedom, -np.abs(estimate) / error))
    return {"ci_low": estimate - margin, "ci_high": estimate + margin, "p": p, "error": error}


def holm(p: pl.Expr) -> pl.Expr:
    """Holm's adjustment of one family of p-values. Nulls are not counted as tests."""
    ascending = p.sort(nulls_last=True)
    adjusted = (ascending * (p.count() - pl.int_range(pl.len()))).cum_max().clip(upper_bound=1)
    return adjusted.gather(p.arg_sort(nulls_last=True).arg_sort())
