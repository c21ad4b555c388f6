"""Copies results to MLflow: a parent run per configuration, and a child per run.

The output folder is the record. Copying again adds what is new, finishes what was cut short,
and moves to MLflow's bin what an earlier form of the study left.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from milbench.runtime.privacy import NO_REPORTING
from milbench.storage import content_key

os.environ.update(NO_REPORTING)  # MLflow reads these as it is imported
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # by default it tries for minutes
os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, ViewType

OWNER_TAG, ENTRY_TAG, PARENT_TAG = "milbench.output", "milbench.entry", "mlflow.parentRunId"


@dataclass(frozen=True)
class Tracked:
    """One MLflow run."""

    name: str
    params: dict[str, str]
    metrics: dict[str, float]
    started: float
    seconds: float
    curves: dict[str, list[float]] = field(default_factory=dict)
    failure: str | None = None
    children: Sequence["Tracked"] = ()

    @property
    def identity(self) -> str:
        return content_key(self.name, self.params, self.metrics, self.failure)


def sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database))}"


def copy_to_mlflow(
    uri: str, experiment: str, artifacts: Path | None, owner: str, parents: Sequence[Tracked]
) -> None:
    """`owner` tells this output folder's runs from others in the same experiment."""
    client = MlflowClient(uri)
    if found := client.get_experiment_by_name(experiment):
        experiment_id = found.experiment_id
        if found.lifecycle_stage == "deleted":
            client.restore_experiment(experiment_id)
    else:
        location = artifacts.as_uri() if artifacts else None
        experiment_id = client.create_experiment(experiment, location)
    earlier = {run.data.tags[ENTRY_TAG]: run for run in _own_runs(client, experiment_id, owner)}

    def put(tracked: Tracked, parent_id: str | None) -> str:
        identity = tracked.identity
        if (run := earlier.pop(identity, None)) is None:
            tags = {OWNER_TAG: owner, ENTRY_TAG: identity}
            tags |= {PARENT_TAG: parent_id} if parent_id else {}
            tags |= {"mlflow.note.content": tracked.failure} if tracked.failure else {}
            run = client.create_run(experiment_id, _ms(tracked.started), tags, tracked.name[:250])
        run_id: str = run.info.run_id
        if run.info.lifecycle_stage == "deleted":
            client.restore_run(run_id)
        if run.data.tags.get(PARENT_TAG) != parent_id:
            client.set_tag(run_id, PARENT_TAG, parent_id)
        if run.info.status == "RUNNING":
            _fill(client, run_id, tracked)
        return run_id

    for parent in parents:
        parent_id = put(parent, None)
        for child in parent.children:
            put(child, parent_id)
    for stale in earlier.values():
        if stale.info.lifecycle_stage != "deleted":
            client.delete_run(stale.info.run_id)


def _fill(client: MlflowClient, run_id: str, tracked: Tracked) -> None:
    ended = _ms(tracked.started + tracked.seconds)
    metrics = [Metric(name, value, ended, 0) for name, value in tracked.metrics.items()]
    for name, curve in tracked.curves.items():
        metrics += [Metric(name, value, ended, epoch) for epoch, value in enumerate(curve, 1)]
    params = [Param(name, value) for name, value in tracked.params.items()]
    client.log_batch(run_id, metrics, params, synchronous=True)
    client.set_terminated(run_id, "FAILED" if tracked.failure else "FINISHED", ended)


def _own_runs(client: MlflowClient, experiment_id: str, owner: str) -> Iterator[Run]:
    token: Any = None
    while True:
        page = client.search_runs(
            [experiment_id], f"tags.`{OWNER_TAG}` = '{owner}'", ViewType.ALL, 2000, page_token=token
        )
        yield from page
        if not (token := page.token):
            return


def _ms(seconds: float) -> int:
    return int(seconds * 1000)
