"""Optuna proposes and prunes the trials. Our own records are what a search resumes from."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna
from optuna import distributions
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from milbench.search_space import Range, Space, Trial
from milbench.storage import atomic

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)

STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
RANDOM_TRIALS, UNPRUNED_TRIALS, UNPRUNED_EPOCHS = 5, 3, 2

ShouldPrune = Callable[[int, float], bool]
"""Takes an epoch and its score."""


def further_trials(
    space: Space,
    done: list[Trial],
    try_out: Callable[[dict[str, Any], ShouldPrune], Trial],
    seed: int,
    minimise: bool,
) -> Iterator[Trial]:
    """Trials without end, one after another."""
    study = _study(space, done, minimise)
    study.pruner = optuna.pruners.MedianPruner(UNPRUNED_TRIALS, UNPRUNED_EPOCHS + 1)
    for number in itertools.count(len(done)):
        # A fresh sampler for each trial makes a resumed search propose what an unbroken one would.
        trial_seed = (seed + number) % 2**32
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=trial_seed)
        asked = study.ask(_distributions(space))

        def should_prune(epoch: int, score: float, asked: optuna.Trial = asked) -> bool:
            asked.report(score, epoch)
            return asked.should_prune()

        trial = try_out(asked.params, should_prune)
        study.tell(
            asked, trial.scores[-1] if trial.state == "complete" else None, STATES[trial.state]
        )
        yield trial


def importance(space: Space, trials: list[Trial], minimise: bool) -> dict[str, float]:
    """Each option's share in setting the best trials apart (PED-ANOVA); none from too few."""
    scored = [trial for trial in trials if trial.state != "failed"]
    if len(scored) < RANDOM_TRIALS or len({trial.scores[-1] for trial in scored}) < 2:
        return {}
    # Pruned trials count too: they are most of what is known about bad settings.
    study = _study(space, [replace(trial, state="complete") for trial in scored], minimise)
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def write_journal(path: Path, searches: Iterable[tuple[str, Space, list[Trial], bool]]) -> None:
    """All searches in one file that `optuna-dashboard` opens."""
    with atomic(path) as temporary:
        storage = optuna.storages.JournalStorage(JournalFileBackend(str(temporary)))
        for name, space, trials, minimise in searches:
            _study(space, trials, minimise, study_name=name, storage=storage)


def _study(space: Space, trials: list[Trial], minimise: bool, **place: Any) -> optuna.Study:
    study = optuna.create_study(direction="minimize" if minimise else "maximize", **place)
    study.add_trials(
        optuna.trial.create_trial(
            state=STATES[trial.state],
            value=None if trial.state == "failed" else trial.scores[-1],
            params=trial.params,
            distributions=_distributions(space),
            intermediate_values=dict(enumerate(trial.scores, 1)),
        )
        for trial in trials
    )
    return study


def _distributions(space: Space) -> dict[str, distributions.BaseDistribution]:
    def convert(allowed: Range) -> distributions.BaseDistribution:
        if allowed.choices is not None:
            return distributions.CategoricalDistribution(allowed.choices)
        if isinstance(allowed.low, int):
            return distributions.IntDistribution(allowed.low, int(allowed.high), allowed.log)
        return distributions.FloatDistribution(allowed.low, allowed.high, allowed.log)

    return {name: convert(allowed) for name, allowed in sorted(space.items())}
