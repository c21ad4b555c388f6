from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from made_up import results_of
from milbench.analysis.pooled import Pooled, pooled
from milbench.analysis.subgroups import subgroup_scores
from milbench.training.classification import Scored


def positives(right, patients):
    """Slides of the positive class alone."""
    scored = Scored(np.ones(len(right), int), np.eye(2)[right.astype(int)], "ab", 1)
    return Pooled(scored, np.arange(len(right)), patients, np.zeros(len(right), int))


def test_sensitivity_and_specificity_are_the_means_over_runs():
    results = results_of({("a", "none"): 1.0})
    (pool,) = pooled(results, "d").values()
    for metric in ("sensitivity", "specificity"):
        assert getattr(pool, metric)(1).value == pytest.approx(results.runs[metric].mean())


@pytest.mark.parametrize("copies", [1, 6])
@pytest.mark.parametrize("right", [0, 25, 37, 40])
def test_copies_of_a_patients_slide_leave_wilsons_interval_as_it_is(right, copies):
    pool = positives((np.arange(40) < right).repeat(copies), np.arange(40).repeat(copies))
    wilson = stats.binomtest(right, 40).proportion_ci(method="wilson")
    assert pool.sensitivity(1) == pytest.approx((right / 40, *wilson), abs=0.015)
    assert pool.specificity(1).value is None


def test_the_interval_covers_the_truth_when_a_patients_slides_are_alike():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        patients = np.arange(30).repeat(rng.integers(1, 6, 30))
        right = rng.random(len(patients)) < rng.beta(1.7, 0.3, 30)[patients]
        _, low, high = positives(right, patients).sensitivity(1)
        covered.append(low < 0.85 < high)
    assert 0.91 < np.mean(covered) < 0.99


def test_a_group_in_which_the_model_is_blind_stands_out():
    results = results_of({("a", "none"): 2.0}, splits=1, patients=200)
    old = pl.col("slide_id").str.slice(1).cast(int) >= 100
    noise = pl.Series(np.random.default_rng(0).random(200))
    blind = results.predictions.with_columns(p_b=pl.when(old).then(noise).otherwise("p_b"))
    group = pl.when(old).then(pl.lit("old")).otherwise(pl.lit("young"))
    results = replace(
        results,
        predictions=blind.with_columns(p_a=1 - pl.col("p_b")),
        subgroups=results.cohort.select("dataset", "slide_id", column=pl.lit("age"), group=group),
    )
    pools = pooled(results, "d")
    _, young, older = subgroup_scores(results, pools, ["auc"], *pools).rows(named=True)
    own = results.predictions.filter(old)
    assert older["value"] == pytest.approx(roc_auc_score(own["label"], own["p_b"]))
    assert (older["group"], older["patients"], older["positive"]) == ("old", 100, 50)
    assert older["ci_low"] < 0.5 < older["ci_high"] < 0.8 < young["ci_low"]
    # The standard error of an AUC under chance, for two classes of 50.
    error = np.sqrt(101 / (12 * 50 * 50))
    assert older["ci_high"] - older["ci_low"] == pytest.approx(2 * 1.96 * error, rel=0.15)
