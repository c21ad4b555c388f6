"""Schedules jobs as Ray Tune trials, on actors that are reused."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray import tune

from milbench.runtime.host import RETRIES, Host, Reply, Sizing, died, size_workers
from milbench.runtime.work import Request

# The run's own files are the record, so Tune need not keep its own.
TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
}


class Trial(tune.Trainable):
    """Serves one of its jobs in each step."""

    def setup(self, config: dict[str, Any], *, request: Request, sizing: Sizing) -> None:  # type: ignore[override]
        self.host = Host(request.make_worker, sizing)
        self.jobs = request.jobs
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.waiting = list(new_config["jobs"])
        return True

    def step(self) -> dict[str, Any]:
        index = self.waiting.pop(0)
        return {"reply": (index, self.host.serve(self.jobs[index])), "done": not self.waiting}


class Forward(tune.Callback):
    """Passes on each job's result as it arrives."""

    def __init__(self, reply: Reply, unanswered: set[int]) -> None:
        self.reply, self.unanswered = reply, unanswered

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any
    ) -> None:
        index, payload = result["reply"]
        if index in self.unanswered:
            self.unanswered.remove(index)
            self.reply((index, payload))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tune.Callback, ()  # Tune pickles its callbacks, and a connection cannot be


def run_trials(request: Request, reply: Reply, scratch: Path) -> None:
    sizing = size_workers(request)
    os.environ.update(TUNE_SETTINGS, TUNE_MAX_PENDING_TRIALS_PG=str(sizing.workers))
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)  # it misses those records
    unanswered = set(range(len(request.jobs)))
    trainable = tune.with_resources(
        tune.with_parameters(Trial, request=request, sizing=sizing),
        {"cpu": sizing.cores, "gpu": sizing.gpus},
    )

    def fit(trials: list[list[int]]) -> None:
        tune.Tuner(
            trainable,
            param_space={"jobs": tune.grid_search(trials)},
            tune_config=tune.TuneConfig(
                reuse_actors=True,
                max_concurrent_trials=sizing.workers,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=str(scratch / "tune"),
                callbacks=[Forward(reply, unanswered)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()

    fit(list(_shrinking_groups(len(request.jobs), sizing.workers)))
    # A job that kills its process takes the rest of its trial along. Alone, it harms no other.
    for _ in range(RETRIES):
        if unanswered:
            fit([[index] for index in sorted(unanswered)])
    for index in sorted(unanswered):
        reply((index, died()))


def _shrinking_groups(jobs: int, workers: int) -> Iterator[list[int]]:
    """Large trials first, which cost little to schedule; small ones last, so all end together."""
    start = 0
    while start < jobs:
        size = max(1, (jobs - start) // (4 * workers))
        yield list(range(start, start + size))
        start += size
