"""What a test that found no winner does show, and how large a study would settle it."""

import numpy as np
import polars as pl
from scipy import special

from milbench.analysis.intervals import POWER, SIGNIFICANCE


def with_ties(tests: pl.DataFrame, corrected: str) -> pl.DataFrame:
    """Adds `equivalent_within`, `p_equivalent`, `patients_needed` and `splits_needed`.

    Takes paired tests, each with the `margin` that applies, the `patients` in its dataset, the
    number of `tests` in its family, and a p that is `corrected` for those.
    """
    columns = "difference", "error", "floor", "freedom", "splits", "margin", "patients", "tests"
    difference, error, floor, freedom, splits, margin, patients, family = (
        tests.select(pl.col(columns).cast(pl.Float64)).to_numpy().T
    )
    size = np.abs(difference)
    # Two one-sided tests. There is no error, and so no claim, where two methods never disagree.
    p_equivalent = special.stdtr(freedom, (size - margin) / error)
    within = size + special.stdtrit(freedom, 1 - SIGNIFICANCE) * error

    def target(freedom: np.ndarray | float) -> np.ndarray:
        """The error at which a winner or else equivalence would show, if `size` is the truth."""
        power = special.stdtrit(freedom, POWER)
        winner = special.stdtrit(freedom, 1 - SIGNIFICANCE / 2 / family.clip(1)) + power
        # Where the truth is 0, both of the one-sided tests can fail.
        equal = special.stdtrit(freedom, 1 - SIGNIFICANCE) + special.stdtrit(
            freedom, (1 + POWER) / 2
        )
        return np.fmax(size / winner, (margin - size) / equal)

    tied = (tests[corrected].to_numpy() >= SIGNIFICANCE) & ~(p_equivalent < SIGNIFICANCE)
    with np.errstate(divide="ignore", invalid="ignore"):
        growth = np.where(tied, (error / target(freedom)) ** 2, np.nan)
        room = np.where(tied, target(np.inf) ** 2 - floor**2, np.nan)
        repeats = np.where(room > 0, np.ceil((error**2 - floor**2) / room).clip(2), np.nan)
    found = {
        "equivalent_within": within,
        "p_equivalent": p_equivalent,
        "patients_needed": np.ceil(patients * growth),
        "splits_needed": splits * repeats,
    }
    return tests.with_columns(
        pl.Series(name, values, nan_to_null=True) for name, values in found.items()
    ).with_columns(pl.col("patients_needed", "splits_needed").cast(pl.Int64, strict=False))
