"""Synthetic cohorts and quick learners, for measuring how the paired test behaves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import special

from milbench.analysis.paired import Sample
from milbench.analysis.predictions import RunPredictions
from milbench.analysis.results import CONFIGURATION
from milbench.analysis.samples import samples
from milbench.training.classification import Scored

Learner = Callable[[np.ndarray, np.ndarray, np.ndarray, np.random.Generator], np.ndarray]
"""From training features, their one-hot labels and test features, to logits."""


def linear(x: np.ndarray, y: np.ndarray, test: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    centre = x.mean(0)
    x, penalty = x - centre, len(x) / 2 * np.eye(x.shape[1])
    weights = np.linalg.solve(x.T @ x + penalty, x.T @ (y / y.mean(0)))
    return (test - centre) @ weights * 2


def network(x: np.ndarray, y: np.ndarray, test: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A small hidden layer that the seed decides."""
    hidden = rng.normal(size=(x.shape[1], 16)) / x.shape[1] ** 0.5
    return linear(2 * np.tanh(x @ hidden), y, 2 * np.tanh(test @ hidden), rng)


def erratic(x: np.ndarray, y: np.ndarray, test: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Runs differ in confidence, and one in five learns from a few slides only."""
    kept = rng.random(len(x)) < (0.15 if rng.random() < 0.2 else 1)
    kept[y.argmax(0)] = True
    return linear(x[kept], y[kept], test, rng) * rng.lognormal(0, 0.3)


def selective(
    x: np.ndarray, y: np.ndarray, test: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Uses the two features that look best."""
    best = np.argsort((x.T @ (y / y.mean(0))).std(1))[-2:]
    return linear(x[:, best], y, test[:, best], rng)


def nearest(x: np.ndarray, y: np.ndarray, test: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A vote of three neighbours."""
    distances = (x**2).sum(1) - 2 * test @ x.T
    return np.log(y[distances.argpartition(3)[:, :3]].sum(1) + 0.5)


@dataclass(frozen=True)
class Scenario:
    name: str
    patients: int
    learner: Learner = linear
    signal: float = 1.5
    """How many standard deviations lie between two classes."""
    features: int = 12
    shared: float = 0.7
    """The correlation between the features that two learners see."""
    classes: Sequence[float] = (0.5, 0.5)
    most_slides: int = 1
    folds: int = 5
    repeats: int = 1
    seeds: int = 1
    holdout: bool = False
    sites: bool = False
    """Whether each fold is a site, with a signal of its own."""
    external: int = 0
    """Patients in a test set that all splits share."""
    rival: Learner | None = None
    """Takes the first learner's place."""


def study(
    scenario: Scenario, gains: Sequence[float], rng: np.random.Generator
) -> Iterator[RunPredictions]:
    """The runs of a new cohort: a configuration for each gain, which adds to the signal."""
    size, width, kinds = scenario.patients, scenario.features, len(scenario.classes)
    label = rng.choice(kinds, size + scenario.external, p=scenario.classes)
    label[: 2 * scenario.folds * kinds] = np.arange(2 * scenario.folds * kinds) % kinds
    patient = np.arange(len(label)).repeat(rng.integers(1, scenario.most_slides + 1, len(label)))
    tests = list(_test_parts(scenario, label[:size], rng))
    # Each class raises features of its own.
    pattern = (np.arange(width) % kinds == label[:, None]) / (2 * width / kinds) ** 0.5

    def noise() -> np.ndarray:
        own = rng.normal(size=pattern.shape)
        for tested in tests if scenario.sites else ():
            own[tested] += rng.normal(0, 0.7) * pattern[tested]
        return (own[patient] + 0.5 * rng.normal(size=(len(patient), width))) / 1.25**0.5

    common, y = noise() * scenario.shared**0.5, np.eye(kinds)[label[patient]]
    classes, positive = list(map(str, range(kinds))), 1 if kinds == 2 else None
    for number, gain in enumerate(gains):
        x = common + noise() * (1 - scenario.shared) ** 0.5
        x += (scenario.signal + gain) * pattern[patient]
        learner = scenario.rival if scenario.rival and not number else scenario.learner
        for split, tested in enumerate(tests):
            train = np.r_[~tested, np.zeros(scenario.external, bool)][patient]
            test = patient >= size if scenario.external else ~train
            for seed in range(scenario.seeds):
                answers = special.softmax(learner(x[train], y[train], x[test], rng), 1)
                scored = Scored(label[patient[test]], answers, classes, positive)
                configuration = (f"{number:03}",) * len(CONFIGURATION)
                yield RunPredictions(configuration, str(split), seed, patient[test], scored)


def samples_of(
    scenario: Scenario, runs: Sequence[RunPredictions], metrics: Sequence[str]
) -> dict[str, Sample]:
    sizes = scenario.folds - 1, 1  # only their ratio counts
    rows = [
        (
            *run.configuration,
            run.split,
            run.seed,
            *sizes,
            *(run.scored.metric(m)[0] for m in metrics),
        )
        for run in runs
    ]
    columns = [*CONFIGURATION, "split", "seed", "n_train", "n_test", *metrics]
    table = pl.DataFrame(rows, columns, orient="row")
    return samples(table, runs, metrics, metrics, fixed=scenario.external > 0)


def _test_parts(
    scenario: Scenario, labels: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    for _ in range(scenario.repeats):
        fold = np.lexsort((rng.random(len(labels)), labels)).argsort() % scenario.folds
        yield from (fold == each for each in range(1 if scenario.holdout else scenario.folds))
