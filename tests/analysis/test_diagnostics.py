import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from made_up import results_of, with_scores
from milbench.analysis import predictions, sites
from milbench.analysis.combine import combine
from milbench.analysis.ranks import friedman, ranks_across_datasets
from milbench.analysis.summary import Analysis
from milbench.analysis.variance import detectable_difference, split_and_seed, variance_shares


def auc_scores(scores):
    return Analysis(with_scores(scores)).scores.filter(metric="auc")


def test_the_worked_friedman_example():
    test = friedman(
        np.array([(0.9, 0.8, 0.7), (0.85, 0.86, 0.6), (0.7, 0.6, 0.65), (0.95, 0.9, 0.8)])
    )
    assert test.ranks.tolist() == [1.25, 2, 2.75]
    assert (test.chi_square, test.p) == pytest.approx((4.5, 0.105399), abs=1e-6)
    assert test.critical_difference == pytest.approx(2.344 * np.sqrt(3 * 4 / (6 * 4)), abs=1e-3)


@given(st.integers(0, 999))
def test_friedman_with_ties_matches_scipy(seed):
    scores = np.random.default_rng(seed).integers(3, size=(6, 4)) / 4
    assert friedman(scores).p == pytest.approx(stats.friedmanchisquare(*scores.T).pvalue)


def test_the_worked_variance_example():
    scores = auc_scores({("a", "none"): [(0.70, 0.74), (0.80, 0.78), (0.90, 0.86)]})
    found = split_and_seed(scores).select("var_seed", "var_split").row(0)
    assert found == pytest.approx((0.000600, 0.006133), abs=1e-6)


def test_variance_shares_recover_planted_effects():
    split, seed = np.array([[-0.1], [0.1]]), np.array([-0.05, 0.05])
    scores = {
        (m, a): 0.5 + 0.2 * sign + split + seed for m, sign in (("a", -1), ("b", 1)) for a in "xy"
    }
    expected = {"split": 4 / 21, "model": 16 / 21, "augmentation": 0, "seed": 1 / 21}
    assert variance_shares(auc_scores(scores)) == pytest.approx(expected)


def test_the_detectable_difference_is_found_four_times_in_five():
    tests = pl.DataFrame({"error": [0.02], "freedom": [19]})
    shifted = stats.nct(19, detectable_difference(tests) / 0.02)
    assert shifted.sf(stats.t.ppf(0.975, 19)) == pytest.approx(0.8, abs=0.01)


def test_mean_curves_enclose_the_mean_scores():
    results = results_of({("a", "none"): 1.0}, patients=300)
    roc, precision = predictions.mean_curves(results)
    assert np.trapezoid(roc, predictions.CURVE_GRID) == pytest.approx(
        results.runs["auc"].mean(), abs=0.005
    )
    assert precision.mean() == pytest.approx(results.runs["average_precision"].mean(), abs=0.01)


def test_a_mislabelled_slide_heads_the_list_and_lowers_its_sites_recall():
    results = results_of({("a", "none"): 20.0}, patients=12)
    for frame in (results.predictions, results.cohort):
        frame[np.flatnonzero(frame["slide_id"] == "s0").tolist(), "label"] = "b"
    assert predictions.most_often_wrong(results).select("slide_id", "wrong").rows() == [("s0", 1)]
    imperfect = sites.site_metrics(results).filter(pl.col("recall") < 1)
    assert imperfect.select("site", "label", "recall").rows() == [("site 0", "b", 2 / 3)]
    assert (
        predictions.confusions(results).filter(label="b", prediction="a")["share"].item() == 1 / 7
    )


@pytest.mark.parametrize(
    ("a", "b", "warned"),
    [([20, 22], [19, 21], False), ([30, 8], [9, 30], True), ([2, 0], [0, 2], True)],
)
def test_a_site_that_predicts_the_label_is_noticed(a, b, warned):
    assert bool(sites.site_warning(pl.DataFrame({"site": ["x", "y"], "a": a, "b": b}))) == warned


def test_combined_studies_are_paired_only_on_the_same_splits():
    first = results_of({("mean", "none"): 0.5, ("a", "none"): 1.0})
    second = results_of({("mean", "none"): 0.5, ("a", "none"): 2.0, ("b", "none"): 3.0})
    resplit = results_of({("mean", "none"): 0.5, ("a", "none"): 1.0}, splits=3)
    analysis = Analysis(combine([first, second, resplit]))
    assert analysis.ranking.select("dataset", "model", "n").rows() == [
        *(("d", model, 5) for model in ("b", "a (study 2)", "a", "mean")),
        *(("d (study 3)", model, 3) for model in ("a", "mean")),
    ]
    assert ranks_across_datasets(analysis) is None  # they share slides


def test_ranks_across_independent_datasets():
    skills = {("a", "none"): 0.0, ("b", "none"): 3.0, ("c", "none"): 1.0}
    found = ranks_across_datasets(Analysis(combine([results_of(skills, dataset=n) for n in "xyz"])))
    assert found[1].select("model", "mean_rank").rows() == [("b", 1), ("c", 2), ("a", 3)]
