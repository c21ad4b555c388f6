"""The paired test and what is built on it, against formulas and planted effects."""

import tracemalloc
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats
from sklearn.metrics import f1_score

from experiments.false_winners import p_values
from experiments.synthetic_studies import Scenario, samples_of, study
from made_up import results_of, with_scores
from milbench.analysis import all_pairs, bootstrap, jackknife
from milbench.analysis.paired import paired_tests
from milbench.analysis.predictions import each_run
from milbench.analysis.results import CONFIGURATION, Results
from milbench.analysis.summary import Analysis
from milbench.analysis.ties import with_ties
from milbench.reporting import effects
from milbench.reporting.dataset import DatasetView
from milbench.reporting.findings import findings

TWO = {("a", "none"): 1.0, ("b", "none"): 1.3}
GRID = {
    (m, a): 0.5 + 0.1 * i + 0.3 * (a == "mix")
    for i, m in enumerate("abcd")
    for a in ("none", "mix")
}


def compared(results, metric="auc"):
    return Analysis(results).comparisons.filter(metric=metric).row(0, named=True)


def as_folds(results):
    """Each split tests patients of its own."""
    split = results.runs.select("run_id", "split")
    predictions = results.predictions.join(split, "run_id", maintain_order="left")
    own = predictions.with_columns(patient_id=pl.format("{} {}", "patient_id", "split"))
    return replace(results, predictions=own.drop("split"))


def delong(a, b):
    wins = [
        np.greater.outer(s.probabilities[s.labels == 1, 1], s.probabilities[s.labels == 0, 1])
        for s in (a, b)
    ]
    lead = wins[0].astype(float) - wins[1]
    return sum(side.var(ddof=1) / len(side) for side in (lead.mean(0), lead.mean(1)))


def test_one_split_gets_delongs_test_and_the_paired_t_test():
    results = results_of(TWO, splits=1, patients=60)
    a, b = (run.scored for run in each_run(results))
    row = compared(results)
    assert (row["method"], row["error"]) == ("patients", pytest.approx(delong(a, b) ** 0.5))
    losses = [-np.log(s.probabilities[np.arange(60), s.labels]) for s in (a, b)]
    expected = stats.ttest_rel(*losses).pvalue
    assert compared(results, "log_loss")["p"] == pytest.approx(expected, rel=0.01)


def test_any_other_metric_is_scored_without_each_patient():
    results = results_of(TWO, splits=1, patients=15, copies=2, classes=list("xyz"))
    a, b = each_run(results)
    leads = [
        np.subtract.reduce(
            [
                f1_score(s.labels[kept], s.probabilities[kept].argmax(1), average="macro")
                for s in (a.scored, b.scored)
            ]
        )
        for kept in a.patients != np.unique(a.patients)[:, None]
    ]
    assert compared(results, "macro_f1")["error"] == pytest.approx(np.std(leads) * 14**0.5)


@pytest.mark.parametrize("metric", ["auc", "log_loss"])
def test_copies_of_a_slide_are_no_more_evidence(metric):
    one, five = (compared(as_folds(results_of(TWO, copies=n)), metric) for n in (1, 5))
    assert five["error"] == pytest.approx(one["error"], rel=1e-5)


def test_many_patients_are_left_out_in_groups(monkeypatch):
    results = results_of(TWO, splits=1, patients=600)
    exact = compared(results)["error"]
    monkeypatch.setattr(jackknife, "MOST_GROUPS", 200)
    assert compared(results)["error"] == pytest.approx(exact, rel=0.15)


def test_folds_follow_the_formula_in_the_docs():
    results = as_folds(results_of({("a", "none"): 1.5, ("b", "none"): 2.0}, patients=100))
    swing = pl.Series([0.0] * 5 + [0.1, -0.1, 0, 0.05, -0.05])
    results = replace(results, runs=results.runs.with_columns(pl.col("auc") + swing))
    runs = [run.scored for run in each_run(results)]
    within = np.mean([delong(a, b) for a, b in zip(runs[:5], runs[5:], strict=True)])
    between = np.diff(results.runs["auc"].to_numpy().reshape(2, 5), axis=0).var(ddof=1)
    row = compared(results)
    assert row["method"] == "patients and retraining"
    assert row["error"] ** 2 == pytest.approx(1.45 * within / 5 + 0.45 * (between - within))


def test_a_class_with_one_test_patient_keeps_the_corrected_t_test():
    results = as_folds(results_of(TWO, patients=3))
    without = replace(results, predictions=results.predictions.clear())
    assert compared(results)["method"] == "corrected t"
    assert compared(results)["p"] == compared(without)["p"]


@pytest.mark.parametrize(
    "scenario", [Scenario("weak", 60, signal=0.3, shared=0), Scenario("clear", 200)]
)
def test_equal_learners_are_rarely_told_apart_and_a_better_one_more_often(scenario):
    p = p_values(scenario, 0.4, 40, np.random.default_rng(0))
    assert (p[:, :, 1, :-1] < 0.05).mean() < 0.08
    plain, paired = (p[..., -1] < 0.01).sum((0, 1))
    assert paired > 1.5 * plain or scenario.signal < 1


def test_seeds_and_repeats_narrow_the_interval_but_are_not_new_patients():
    def error(**more):
        scenario = Scenario("", 200, **more)
        runs = list(study(scenario, [0, 0], np.random.default_rng(0)))
        sample = samples_of(scenario, runs, ["auc"])["auc"]
        return paired_tests(sample, np.array([0]), np.array([1]))["error"].item()

    assert error(seeds=3) == pytest.approx(error(), rel=1e-4)  # this learner draws nothing
    assert error(repeats=10) > 0.6 * error()


def test_no_order_of_rows_shows():
    results = replace(as_folds(results_of(GRID, seeds=2)), baselines={"model": "a"})
    frames = {
        n: getattr(results, n).sample(fraction=1, shuffle=True, seed=0)
        for n in ("runs", "predictions")
    }
    first, second = Analysis(results), Analysis(replace(results, **frames))
    for table in ("comparisons", "main_effects", "against_best"):
        own, other = (getattr(each, table) for each in (first, second))
        assert_frame_equal(own, other, check_row_order=False, rel_tol=1e-4)


def test_a_main_effect_finds_what_no_single_model_shows():
    analysis = Analysis(as_folds(results_of(GRID, patients=50)))
    single = analysis.comparisons.filter(metric="auc", axis="augmentation")
    (row,) = analysis.main_effects.filter(metric="auc", axis="augmentation").rows(named=True)
    assert (row["entry"], row["baseline"], row["settings"]) == ("mix", "none", 4)
    assert row["difference"] == pytest.approx(single["difference"].mean())
    assert row["error"] == pytest.approx(single["error"].mean() / 2, rel=0.3)  # independent noise
    assert row["p_holm"] < 0.05 < single["p_holm"].median()
    view = DatasetView(analysis, "d")
    assert "over 4 settings, the augmentation mix beats none" in " ".join(findings(view))
    assert len(effects.main_effects(view).blocks[1].shown) == 4


def test_a_main_effect_stays_paired_when_a_run_fails():
    level = np.array([[0.0], [0.01], [0.03]])
    scores = {("a", "none"): 0.5 + level, ("a", "mix"): 0.6 + level}
    scores |= {("b", "none"): 0.8 + level, ("b", "mix"): 0.9 + level + [[0], [np.nan], [0]]}
    found = Analysis(with_scores(scores)).main_effects.filter(metric="auc", entry="mix")
    assert found["difference"].item() == pytest.approx(0.1)


def test_max_t_is_tukeys_range_test_for_independent_equals_and_free_for_copies():
    first, second = np.triu_indices(6, 1)
    p = np.r_[2 * stats.norm.sf(2.85), np.full(14, 0.5)]
    found = all_pairs._max_t(first, second, np.ones(15), p)[0]
    assert found == pytest.approx(stats.studentized_range.sf(2.85 * 2**0.5, 6, np.inf), abs=0.005)

    skills = {(f"{name}{copy}", "none"): s for name, s in (("a", 1), ("b", 1.1)) for copy in "123"}
    tests = Analysis(results_of(skills, 1, patients=40, shared_noise=True)).against_best
    row = tests.filter(model="a1").row(0, named=True)
    assert row["p_all_pairs"] == pytest.approx(row["p"], abs=0.005)
    assert row["p_holm"] > 5 * row["p"]


def test_equivalence_is_two_one_sided_tests_and_the_needed_size_has_its_power():
    tests = pl.DataFrame({"difference": [0.01, 0.01], "margin": [0.05, None]}).with_columns(
        error=0.02, floor=0.002, freedom=1e6, splits=5, patients=100, tests=1, p=0.6
    )
    equal, tied = with_ties(tests, "p").rows(named=True)
    assert equal["p_equivalent"] == pytest.approx(stats.norm.sf(2), rel=1e-4)
    assert equal["equivalent_within"] == pytest.approx(stats.norm.ppf(0.95, 0.01, 0.02), rel=1e-4)
    assert (equal["patients_needed"], tied["p_equivalent"]) == (None, None)
    errors = (
        0.02 * (100 / tied["patients_needed"]) ** 0.5,
        (0.002**2 + (0.02**2 - 0.002**2) * 5 / tied["splits_needed"]) ** 0.5,
    )
    assert stats.norm.sf(1.96 - 0.01 / np.array(errors)) == pytest.approx(0.8, abs=0.01)


def test_the_report_names_equivalents_and_what_would_settle_a_tie():
    results = as_folds(results_of({("a", "none"): 1.0, ("b", "none"): 1.0}, patients=60))
    wide, none = (DatasetView(Analysis(replace(results, margin=m)), "d") for m in (0.2, None))
    assert "Within 0.2, it is equivalent to " in " ".join(findings(wide))
    assert "to settle the tie with " in " ".join(findings(none))
    assert "p, equivalent" in effects.ties(wide).blocks[0].shown
    assert wide.analysis.comparisons.drop_nulls("p_equivalent")["metric"].to_list() == ["auc"]


def test_methods_that_never_disagree_are_not_called_equivalent():
    twins = results_of(dict.fromkeys(TWO, 9.0), splits=1)
    row = compared(replace(twins, margin=0.01))
    assert (row["p"], row["p_equivalent"]) == (1, None)


def test_stored_results_without_a_margin_open(tmp_path):
    results_of(TWO).save(tmp_path)
    stored = (tmp_path / "study.json").read_text()
    (tmp_path / "study.json").write_text(stored.replace('"margin": null, ', ""))
    assert Results.load(tmp_path).margin is None


def test_the_bootstrap_holds_a_few_draws_at_a_time():
    results = results_of({("a", "none"): 1.0}, 1, patients=200, classes=list(map(str, range(20))))
    tracemalloc.start()
    draws = bootstrap.replicates(results, "d", ["auc"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 200 * 20 * 8
    (own,) = draws[*results.runs.select(CONFIGURATION).row(0), "auc"].values()
    assert own.mean() == pytest.approx(results.runs["auc"].item(), abs=0.005)
