"""python -m experiments.false_winners [COHORTS]

How often the paired test finds a winner among equal learners, and how often it finds a better one.
Each synthetic cohort has three equal learners, and one that sees more signal: as much more as a
test that knew the true standard error of the AUC would find four times in five.
"""

import sys
from dataclasses import replace

import numpy as np
from scipy import special

from experiments.synthetic_studies import (
    Scenario,
    erratic,
    linear,
    nearest,
    network,
    samples_of,
    selective,
    study,
)
from milbench.analysis.intervals import POWER, SIGNIFICANCE
from milbench.analysis.paired import Sample, paired_tests

METRICS = ("auc", "balanced_accuracy", "log_loss")
FIRST, SECOND = np.array([1, 2, 2, 3]), np.array([0, 0, 1, 1])
"""Three pairs of equals, and then the better learner against one of them."""
FAMILY = 11
"""Comparisons of twelve models with a baseline. Holm tests the clearest at 5% over this."""
RARE = (0.85, 0.15)
SCENARIOS = [
    Scenario("40 patients", 40, signal=1.2),
    Scenario("200 patients", 200),
    Scenario("1,000 patients", 1000, shared=0.95),
    Scenario("200, no signal", 200, signal=0, shared=0),
    Scenario("100, 80 features", 100, features=80, shared=0.3),
    Scenario("200, random network", 200, network, shared=1),
    Scenario("300, erratic runs", 300, erratic, shared=0.95),
    Scenario("150, feature selection", 150, selective),
    Scenario("150, three neighbours", 150, nearest),
    Scenario("100, 15% positive", 100, classes=RARE),
    Scenario("900, 15% positive, random network", 900, network, classes=RARE),
    Scenario("120 with 1 to 6 slides each", 120, most_slides=6),
    Scenario("300, four classes", 300, classes=(0.5, 0.25, 0.15, 0.1)),
    Scenario("400, a site per fold", 400, sites=True),
    Scenario("200, 3 folds", 200, folds=3),
    Scenario("300, 10 folds", 300, folds=10),
    Scenario("200, random network, 3 seeds", 200, network, shared=1, seeds=3),
    Scenario("200, 3 repeats", 200, repeats=3),
    Scenario("100, no signal, 3 repeats", 100, signal=0, shared=0, repeats=3),
    Scenario("200, erratic, 2 repeats, 2 seeds", 200, erratic, shared=0.95, repeats=2, seeds=2),
    Scenario("300, 5 holdouts", 300, holdout=True, repeats=5),
    Scenario("40, 32 holdouts", 40, signal=1.2, holdout=True, repeats=32),
    Scenario("200, random network, 10 holdouts", 200, network, holdout=True, repeats=10),
    Scenario("100, and 300 external", 100, external=300),
    Scenario("200, and 200 external, erratic, 2 seeds", 200, erratic, external=200, seeds=2),
]
UNLIKE = [
    Scenario("200, selection against linear", 200, selective, shared=1, rival=linear),
    Scenario("the same, 3 repeats", 200, selective, shared=1, rival=linear, repeats=3),
]


def gain_for(scenario: Scenario, rng: np.random.Generator) -> float:
    wanted = special.ndtri(1 - SIGNIFICANCE / 2) + special.ndtri(POWER)
    gain = 8 / scenario.patients**0.5
    for cohorts in (20, 40, 80):
        scores = [
            [run.scored.metric("auc")[0] for run in study(scenario, [gain, 0], rng)]
            for _ in range(cohorts)
        ]
        leads = np.reshape(scores, (cohorts, 2, -1)).mean(2) @ [1, -1]
        gain *= np.clip(wanted * leads.std() / max(leads.mean(), 1e-9), 0.25, 2) ** 0.8
    return gain


def plain_p(sample: Sample) -> np.ndarray:
    """Of the corrected t-test or, where all splits have one test set, of patients alone."""
    if not sample.fixed:
        unsampled = replace(sample, resampled=np.zeros_like(sample.resampled))
        return paired_tests(unsampled, FIRST, SECOND)["p"].to_numpy()
    scores, moves = sample.scores.mean((1, 2)), np.mean(sample.influence, (0, 2))
    errors = np.linalg.norm(moves[FIRST] - moves[SECOND], axis=1)
    return 2 * special.ndtr(-np.abs(scores[FIRST] - scores[SECOND]) / errors)


def p_values(scenario: Scenario, gain: float, cohorts: int, rng: np.random.Generator) -> np.ndarray:
    """Cohort × metric × (plain test, paired test) × pair."""
    found = []
    for _ in range(cohorts):
        by_metric = samples_of(scenario, list(study(scenario, [0, 0, 0, gain], rng)), METRICS)
        found.append(
            [
                (plain_p(s), paired_tests(s, FIRST, SECOND)["p"].to_numpy())
                for s in by_metric.values()
            ]
        )
    return np.array(found)


def misses(scenario: Scenario, cohorts: int, rng: np.random.Generator) -> np.ndarray:
    """By metric, how often the interval lacks the mean difference over all cohorts."""
    found = []
    for _ in range(cohorts):
        by_metric = samples_of(scenario, list(study(scenario, [0, 0], rng)), METRICS)
        tests = (paired_tests(s, FIRST[:1], SECOND[:1]) for s in by_metric.values())
        found.append([each.select("difference", "ci_low", "ci_high").row(0) for each in tests])
    difference, low, high = np.array(found, float).transpose(2, 0, 1)
    return ((difference.mean(0) < low) | (difference.mean(0) > high)).mean(0)


def main(cohorts: int) -> None:
    def cells(shares: np.ndarray, digits: int = 1) -> str:
        return " / ".join(f"{100 * share:.{digits}f}" for share in shares)

    print(
        "| Patients, and what differs | False, plain | False | Found, plain | Found | Of eleven |"
    )
    ratios = []
    for number, scenario in enumerate(SCENARIOS):
        rng = np.random.default_rng(number)
        p = p_values(scenario, gain_for(scenario, rng), cohorts, rng)
        false = (p[..., :-1] < SIGNIFICANCE).mean((0, 3)).T
        found = np.array([(p[..., -1] < SIGNIFICANCE / n).mean(0).T for n in (1, FAMILY)])
        ratios.append(found[:, 1] / found[:, 0].clip(1 / cohorts))
        row = [*map(cells, false), *(cells(each, 0) for each in found[0]), cells(found[1, :, 0], 0)]
        print(f"| {scenario.name} | {' | '.join(row)} |", flush=True)
    once = np.array([each.repeats == 1 and not each.external for each in SCENARIOS])
    for name, rows in (("all", once | ~once), ("one pass of k-fold", once), ("the rest", ~once)):
        alone, corrected = np.median(np.array(ratios)[rows], (0, 2))
        print(f"Median ratio of power, {name}: {alone:.2f} alone, {corrected:.2f} as one of eleven")
    for scenario in UNLIKE:
        missed = misses(scenario, 2 * cohorts, np.random.default_rng(0))
        print(f"Intervals that miss, {scenario.name}: {cells(missed)}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 500)
