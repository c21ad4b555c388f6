from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss

from made_up import results_of, with_scores
from milbench.analysis import predictions, sites
from milbench.analysis.calibration import reliability
from milbench.analysis.combine import combine
from milbench.analysis.learning import still_improving, worse_than_guessing
from milbench.analysis.ranks import friedman, ranks_across_datasets
from milbench.analysis.summary import Analysis
from milbench.analysis.variance import detectable_difference, split_and_seed, variance_shares
from milbench.pipeline.results import CURVES
from milbench.training.classification import Scored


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
    assert predictions.wrong_slides(results).select("slide_id", "wrong").rows() == [("s0", 5)]
    imperfect = sites.site_metrics(results).filter(pl.col("recall") < 1)
    assert imperfect.select("site", "label", "recall").rows() == [("site 0", "b", 2 / 3)]
    assert (
        predictions.confusions(results).filter(label="b", prediction="a")["share"].item() == 1 / 7
    )


@pytest.mark.parametrize(
    ("a", "b", "warned"),
    [
        ([20, 22], [19, 21], False),
        ([30, 8], [9, 30], True),
        ([2, 0], [0, 2], True),
        ([1, 0], [0, 1], False),  # a site for each patient
        ([700, 40], [100, 60], False),  # significant, and right for 84% against 82%
        ([790, 110], [10, 90], True),  # no site's commonest class is the rare one
    ],
)
def test_a_site_that_predicts_the_label_is_noticed(a, b, warned):
    assert bool(sites.site_warning(pl.DataFrame({"site": ["x", "y"], "a": a, "b": b}))) == warned


def test_the_variance_that_sites_explain_is_the_adjusted_r2_of_a_regression():
    rng = np.random.default_rng(0)
    site = rng.integers(8, size=90)
    label = rng.random(90) < site / 8
    cohort = pl.DataFrame({"patient_id": range(90), "site": site, "label": label.astype(str)})
    r2 = LinearRegression().fit(np.eye(8)[site], label).score(np.eye(8)[site], label)
    found = sites.explained_variance(sites.site_by_label(cohort, ["False", "True"]))
    assert found == pytest.approx(1 - (1 - r2) * 89 / (90 - 8))


def test_slides_that_every_run_gets_wrong_are_ranked_by_how_sure_the_runs_were():
    results = results_of({("a", "none"): 20.0}, patients=12)
    for slide, p in (("s0", 0.6), ("s2", 0.99), ("s4", 0.8)):
        rows = np.flatnonzero(results.predictions["slide_id"] == slide).tolist()
        for column, value in (("p_a", 1 - p), ("p_b", p), ("prediction", "b")):
            results.predictions[rows, column] = value
    wrong = predictions.wrong_slides(results)
    assert wrong["slide_id"].to_list() == ["s2", "s4", "s0"]
    assert wrong.select("p_label", "p_called").row(0) == pytest.approx((0.01, 0.99))


@pytest.mark.parametrize("positive", [0, 1])
def test_the_reliability_curve_matches_scikit_learn(positive):
    rng = np.random.default_rng(0)
    p = rng.random(300) ** 2 * 0.8
    labels, both = (rng.random(300) < p).astype(int), np.c_[1 - p, p]
    found = reliability(Scored(labels, both, "ab", positive))
    observed, predicted = calibration_curve(
        labels == positive, both[:, positive], n_bins=10, strategy="uniform"
    )
    assert found.observed == pytest.approx(observed)
    assert found.predicted == pytest.approx(predicted)


def test_only_a_model_above_the_log_loss_of_the_prevalence_is_named():
    results = results_of(
        {("good", "none"): 2.0, ("noise", "none"): 0.0}, classes=("a", "b", "c"), patients=20
    )
    labels = results.cohort["label"]
    guess = log_loss(labels, np.tile([7 / 20, 7 / 20, 6 / 20], (20, 1)))
    assert worse_than_guessing(results).select("model", "guess").rows() == [
        ("noise", pytest.approx(guess))
    ]


@pytest.mark.parametrize(
    ("training", "validation", "improving"),
    [
        ([0.7, 0.6, 0.5], [0.7, 0.65, 0.6], True),
        ([0.7, 0.6, 0.5], [0.7, 0.5, 0.6], False),
        ([0.7, 0.6, 0.5], [0.7, 0.6, 0.599], False),
        ([0.7], [0.7, 0.6, 0.5, 0.4], True),
        ([0.7, 0.6, 0.5], [], True),
        ([0.7, 0.1, 0.01], [], False),  # it is learning slides by heart
        ([], [], False),
        (None, None, False),
    ],
)
def test_a_loss_that_was_still_falling_is_noticed(training, validation, improving):
    results = results_of({("a", "none"): 1.0}, splits=1)
    curves = pl.DataFrame([(results.runs["run_id"][0], training, validation)], CURVES, orient="row")
    assert len(still_improving(replace(results, curves=curves))) == improving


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
