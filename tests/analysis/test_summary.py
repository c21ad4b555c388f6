from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from made_up import results_of, with_scores
from milbench.analysis.intervals import holm, nadeau_bengio
from milbench.analysis.summary import Analysis, wins_and_losses
from milbench.reporting.dataset import DatasetView
from milbench.reporting.findings import findings
from milbench.study.schema import Focus

WORKED = [0.05, 0, 0.10, 0.05, -0.05, 0.10, 0.05, 0.10]


def corrected(values, n_test=20):
    splits = pl.DataFrame({"value": values, "group": "a", "n_train": 80, "n_test": n_test})
    return nadeau_bengio(splits, ["group"]).row(0, named=True)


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
    results = with_scores(
        {
            ("a", "mix"): [
                [x + d + 0.02, x + d - 0.02] for x, d in zip(level, WORKED, strict=True)
            ],
            ("a", "none"): [[x, x] for x in level],
        }
    )
    (row,) = Analysis(results).comparisons.filter(metric="auc").rows(named=True)
    assert (row["augmentation"], row["baseline_augmentation"]) == ("mix", "none")
    assert (row["difference"], row["p"]) == pytest.approx((0.05, 0.170471), abs=1e-6)


def test_a_failed_run_never_turns_into_a_number():
    results = with_scores({("a", "none"): [[0.6], [None], [0.8]], ("b", "none"): [[None]] * 3})
    a, b = Analysis(results).summary.filter(metric="auc").rows(named=True)
    assert (a["n"], a["mean"], a["sd"]) == pytest.approx((2, 0.7, np.std([0.6, 0.8], ddof=1)))
    assert (b["n"], b["mean"]) == (0, None)


@pytest.mark.parametrize("axis", ["encoder", "stain"])
def test_the_baseline_of_any_axis_can_be_named(axis):
    results = results_of({("a", "none"): 1.0, ("b", "none"): 0.5})
    runs = results.runs.with_columns(pl.col("model").alias(axis), model=pl.lit("m"))
    named = Focus(**{f"baseline_{axis}": "b"}).baselines
    found = Analysis(replace(results, runs=runs, baselines=named)).comparisons
    assert set(found.select(axis, f"baseline_{axis}").rows()) == {("a", "b")}


def test_the_best_is_corrected_over_all_pairs_and_baselines_can_be_named():
    noise = np.random.default_rng(0).normal(0, 0.01, (4, 10, 1))
    results = with_scores({(m, "none"): 0.7 + 0.05 * i + noise[i] for i, m in enumerate("abcd")})
    tests = Analysis(results).against_best.filter(model="a").row(0, named=True)
    assert tests["baseline_model"] == "d"
    assert 4 <= round(tests["p_holm"] / tests["p"]) <= 6  # there are six pairs, not three

    named = Analysis(replace(results, baselines={"model": "c"})).comparisons
    counts = wins_and_losses(named, "auc").select("entry", "baseline", "clear_wins", "clear_losses")
    assert counts.rows() == [("a", "c", 0, 1), ("b", "c", 0, 1), ("d", "c", 1, 0)]


def test_a_lower_loss_ranks_first():
    results = results_of({("good", "none"): 2.0, ("bad", "none"): 0.0})
    assert Analysis(replace(results, primary="log_loss")).ranking["model"][0] == "good"


def test_one_split_gets_a_bootstrap_that_counts_patients():
    skills = {("a", "none"): 0.6, ("b", "none"): 1.5}
    single, fivefold = (
        Analysis(results_of(skills, splits=1, patients=200, copies=n)) for n in (1, 5)
    )
    row = single.summary.filter(model="a", metric="accuracy").row(0, named=True)
    margin = 1.96 * np.sqrt(row["mean"] * (1 - row["mean"]) / 200)
    assert row["method"] == "bootstrap"
    assert (row["ci_high"] - row["ci_low"]) / 2 == pytest.approx(margin, rel=0.12)
    # Five copies of each slide are no more evidence than one.
    assert fivefold.summary["ci_low"].to_list() == pytest.approx(single.summary["ci_low"].to_list())
    assert single.comparisons.filter(metric="auc")["p"].item() < 1e-3

    twins = results_of(skills | {("b", "none"): 0.6}, splits=1, shared_noise=True)
    assert Analysis(twins).comparisons.filter(metric="auc").select("ci_high", "p").row(0) == (0, 1)


def rejection_rates(cohorts, second_signal):
    """How often the naive and the corrected test find one of two learners better, at 5%.

    Each is a nearest-centroid rule on its own five features of the same 40 patients.
    """
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    x = (
        rng.normal(size=(2, cohorts, 40, 5))
        + np.multiply.outer([0.5, second_signal], labels)[:, None, :, None]
    )
    differences = []
    for _ in range(32):
        tested = np.r_[2 * rng.permutation(20)[:4], 2 * rng.permutation(20)[:4] + 1]
        trained = ~np.isin(np.arange(40), tested)
        low, high = (x[:, :, trained & (labels == c)].mean(2, keepdims=True) for c in (0, 1))
        called = ((x[:, :, tested] - (low + high) / 2) * (high - low)).sum(-1) > 0
        differences.append(np.subtract(*(called == labels[tested]).mean(-1)))
    splits = pl.DataFrame(
        {"cohort": np.tile(np.arange(cohorts), 32), "value": np.concatenate(differences)}
    )
    tests = (nadeau_bengio(splits.with_columns(n_train=32, n_test=n), ["cohort"]) for n in (0, 8))
    return [(test["p"] < 0.05).sum() / cohorts for test in tests]


def test_equal_learners_are_rarely_told_apart_and_unequal_ones_usually_are():
    naive, ours = rejection_rates(5000, second_signal=0.5)
    power = rejection_rates(5000, second_signal=2.0)[1]
    assert ours < 0.1 < 0.4 < naive
    assert power > 0.75


def test_several_splits_with_one_test_set_are_compared_on_shared_runs():
    results = results_of(
        {("a", "none"): 0.5, ("b", "none"): 0.5}, patients=30, fixed=True, shared_noise=True
    )
    lost = results.only((pl.col("model") == "a") | (pl.col("split") != "0"))
    row = Analysis(lost).comparisons.filter(metric="auc").row(0, named=True)
    assert (row["difference"], row["ci_low"], row["ci_high"], row["splits"]) == (0, 0, 0, 4)


def test_losing_the_hard_splits_does_not_make_a_winner():
    a = np.array([0.5, 0.5, 0.9, 0.91, 0.92])[:, None]
    b = np.array([np.nan, np.nan, 0.8, 0.811, 0.82])[:, None]
    said = " ".join(
        findings(DatasetView(Analysis(with_scores({("b", "none"): b, ("a", "none"): a})), "d"))
    )
    assert said.startswith("a has the best")
    assert "Ranked last, for lacking scores on some splits: b." in said


def test_a_lead_that_never_varies_is_not_called_a_tie():
    results = with_scores({("a", "none"): [[1.0]] * 5, ("b", "none"): [[0.5]] * 5})
    assert findings(DatasetView(Analysis(results), "d"))[1:] == [
        "Its lead over b cannot be tested, because it never varies."
    ]
