import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from milbench.analysis.intervals import holm, nadeau_bengio
from milbench.analysis.summary import compare, summarise

WORKED = [0.05, 0, 0.10, 0.05, -0.05, 0.10, 0.05, 0.10]


def corrected(values, n_test=20):
    splits = pl.DataFrame({"value": values, "group": "a", "n_train": 80, "n_test": n_test})
    return nadeau_bengio(splits, ["group"]).row(0, named=True)


def runs_of(scores):
    """`scores` maps (model, augmentation) to a list, per split, of a list, per seed."""
    return pl.DataFrame(
        {
            "dataset": "d",
            "encoder": "e",
            "stain": "none",
            "model": model,
            "augmentation": augmentation,
        }
        | {"split": str(split), "seed": seed, "n_train": 80, "n_test": 20, "auc": value}
        for (model, augmentation), splits in scores.items()
        for split, seeds in enumerate(splits)
        for seed, value in enumerate(seeds)
    )


def test_the_worked_nadeau_bengio_example():
    found = corrected(WORKED)
    expected = (0.170471, -0.027400, 0.127400)
    assert (found["p"], found["ci_low"], found["ci_high"]) == pytest.approx(expected, abs=1e-6)
    assert corrected(WORKED, n_test=0)["p"] == pytest.approx(stats.ttest_1samp(WORKED, 0).pvalue)


def test_no_spread_is_no_evidence():
    assert corrected([0.0] * 4)["p"] == 1
    assert corrected([0.1] * 4)["p"] is None
    assert corrected([0.1])["ci_low"] is None


@given(st.lists(st.none() | st.floats(0, 1), min_size=1, max_size=12))
def test_holm_follows_its_definition(values):
    known = sorted(p for p in values if p is not None)
    expected = [
        p if p is None else min(1, max((len(known) - j) * q for j, q in enumerate(known) if q <= p))
        for p in values
    ]
    frame = pl.DataFrame({"p": values}, {"p": pl.Float64})
    assert frame.select(holm(pl.col("p")))["p"].to_list() == pytest.approx(expected)


def test_differences_are_paired_and_seeds_are_averaged_first():
    level = np.linspace(0.5, 0.8, 8)
    runs = runs_of(
        {
            ("a", "mix"): [
                [x + d + 0.02, x + d - 0.02] for x, d in zip(level, WORKED, strict=True)
            ],
            ("a", "none"): [[x, x] for x in level],
        }
    )
    (row,) = compare(runs, ["auc"]).rows(named=True)
    assert (row["augmentation"], row["baseline_augmentation"]) == ("mix", "none")
    assert (row["difference"], row["p"]) == pytest.approx((0.05, 0.170471), abs=1e-6)


def test_a_failed_run_never_turns_into_a_number():
    runs = runs_of({("a", "none"): [[0.6], [None], [0.8]], ("b", "none"): [[None]] * 3})
    a, b = summarise(runs, ["auc"]).rows(named=True)
    assert (a["n"], a["mean"], a["sd"]) == pytest.approx((2, 0.7, np.std([0.6, 0.8], ddof=1)))
    assert (b["n"], b["mean"]) == (0, None)
