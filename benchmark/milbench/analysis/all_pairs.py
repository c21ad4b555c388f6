"""The step-down max-t correction over all pairs, which is milder where they are correlated."""

import numpy as np
import polars as pl
from scipy import special

from milbench.analysis.intervals import holm
from milbench.analysis.paired import Sample, paired_tests

FEWEST_DRAWS, MOST_DRAWS = 1000, 20_000
WORK, CHUNK = 80_000_000, 250_000
"""Pairs × draws, in all and at a time."""


def against(sample: Sample, best: int) -> pl.DataFrame:
    """Each other `row` less the best, with `p_holm` and `p_all_pairs` corrected over all pairs."""
    first, second = np.triu_indices(len(sample.scores), 1)
    first, second = np.where(first == best, [second, first], [first, second])
    tests = paired_tests(sample, first, second).with_columns(
        row=pl.Series(first, dtype=pl.UInt32), p_holm=holm(pl.col("p")), tests=pl.col("p").count()
    )
    simulated = _max_t(first, second, tests["error"].to_numpy(), tests["p"].to_numpy())
    # Holm's is an upper bound, which is closer than the draws can get where p is small.
    corrected = pl.Series(simulated, nan_to_null=True)
    tests = tests.with_columns(p_all_pairs=pl.lit(corrected).clip("p", "p_holm"))
    return tests.filter(second == best)


def _max_t(first: np.ndarray, second: np.ndarray, error: np.ndarray, p: np.ndarray) -> np.ndarray:
    corrected = p.copy()
    if not len(order := np.flatnonzero(error > 0)):
        return corrected
    order = order[np.argsort(-p[order], kind="stable")]
    draws = int(np.clip(WORK / len(order), FEWEST_DRAWS, MOST_DRAWS))
    places = _places(first, second, error)
    noise = (places @ np.random.default_rng(0).normal(size=(len(places), draws))).astype(np.float32)
    products = places @ places.T
    first, second = first[order], second[order]
    squares = products[first, first] + products[second, second] - 2 * products[first, second]
    scale = (squares.clip(1e-24) ** -0.5).astype(np.float32)
    # Tests differ in their degrees of freedom, so they are compared on the normal scale.
    observed = -special.ndtri(p[order] / 2).astype(np.float32)
    largest, beyond = np.zeros(draws, np.float32), np.empty(len(order))
    for start in range(0, len(order), step := CHUNK // draws):
        own = slice(start, start + step)
        drawn = np.abs(noise[first[own]] - noise[second[own]]) * scale[own, None]
        drawn[0] = np.maximum(drawn[0], largest)
        largest = np.maximum.accumulate(drawn, out=drawn)[-1]
        beyond[own] = np.count_nonzero(drawn >= observed[own, None], axis=1)
    corrected[order] = np.maximum.accumulate((beyond[::-1] + 1) / (draws + 1))[::-1]
    return corrected


def _places(first: np.ndarray, second: np.ndarray, error: np.ndarray) -> np.ndarray:
    """A point for each configuration, as far from the others as their difference's standard error.

    This is classical scaling. The angle between two pairs then gives their correlation.
    """
    squares = np.zeros((size := max(first.max(), second.max()) + 1, size))
    squares[first, second] = squares[second, first] = np.nan_to_num(error) ** 2
    centred = squares - squares.mean(0) - squares.mean(1, keepdims=True) + squares.mean()
    values, vectors = np.linalg.eigh(-centred / 2)
    return (vectors * np.sqrt(values.clip(0))) @ vectors.T
