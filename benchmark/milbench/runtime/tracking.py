"""Copies results to MLflow: a parent run per configuration, and a child per run.

The output folder is the record. Copying again adds what is new, finishes what was cut short,
and moves to MLflow's bin what an earlier form of the study left.
"""

import os
import re
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode

from milbench.errors import Refusal, suggest
from milbench.runtime.privacy import NO_REPORTING
from milbench.storage import content_key

os.environ.update(NO_REPORTING)  # MLflow reads these as it is imported
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # by default it tries for minutes
os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, ViewType
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

OWNER_TAG, ENTRY_TAG, PARENT_TAG = "milbench.output", "milbench.entry", "mlflow.parentRunId"
REPORT = "report"
TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}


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
        figures = {name: f"{value:.9f}" for name, value in self.metrics.items()}
        return content_key(self.name, self.params, figures, self.failure)


def sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database))}"


@dataclass(frozen=True)
class Destination:
    uri: str | None
    database: Path
    """Used if there is no URI."""
    experiment: str
    owner: str
    """Tells this output folder's runs from others in the same experiment."""


def copy_to_mlflow(destination: Destination, parents: Sequence[Tracked], report: Path) -> None:
    """The files in the folder `report` become the artifacts of a run of that name."""
    experiment, owner = destination.experiment, destination.owner
    uri = destination.uri or sqlite_uri(destination.database)
    # A database has no place of its own for artifacts, and MLflow would choose ./mlruns.
    served = uri.startswith(("http", "databricks"))
    location = None if served else destination.database.with_name("mlartifacts").as_uri()
    client = MlflowClient(uri)
    if destination.uri is None:
        _move_artifacts(destination.database, location)
    if found := client.get_experiment_by_name(experiment):
        experiment_id = found.experiment_id
        if found.lifecycle_stage == "deleted":
            client.restore_experiment(experiment_id)
    else:
        experiment_id = client.create_experiment(experiment, location, TRAINING_VIEW)
    earlier = {
        run.data.tags[ENTRY_TAG]: run for run in _tagged(client, experiment_id, OWNER_TAG, owner)
    }

    def put(tracked: Tracked, parent_id: str | None, identity: str = "") -> str:
        identity = identity or tracked.identity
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
    holder = client.get_run(put(Tracked(REPORT, {}, {}, time.time(), 0), None, REPORT))
    _artifacts(holder, uri).log_artifacts(str(report))
    for stale in earlier.values():
        if stale.info.lifecycle_stage != "deleted":
            client.delete_run(stale.info.run_id)


def leaderboard_page(uri: str, experiment: str, metric: str, ascending: bool) -> str:
    """Where the UI lists the configurations, best first, and then their runs."""
    if (found := MlflowClient(uri).get_experiment_by_name(experiment)) is None:
        return ""
    view = {
        "workflowType": "machine_learning",
        "orderByKey": f"metrics.`{_metric_key(metric)}_mean`",
        "orderByAsc": str(ascending).lower(),
    }
    return f"/#/experiments/{found.experiment_id}/runs?{urlencode(view)}"


def download_reports(uri: str, experiment: str, part: str, folder: Path) -> list[Path]:
    """A folder of each report run's artifacts."""
    if "://" not in uri and not uri.startswith("databricks"):
        raise Refusal(f"'{uri}' is no tracking URI. Write http://HOST:PORT or sqlite:///FILE.")
    database = Path(unquote(uri.removeprefix("sqlite:///"))).resolve()
    if uri.startswith("sqlite:///") and not database.is_file():
        raise Refusal(f"{uri} does not exist.")  # MLflow would create it
    client = MlflowClient(uri)
    if database.with_name("manifest.json").is_file():
        _move_artifacts(database, database.with_name("mlartifacts").as_uri())
    if (found := client.get_experiment_by_name(experiment)) is None:
        names = [each.name for each in client.search_experiments()]
        raise Refusal(f"MLflow has no experiment '{experiment}'. {suggest(experiment, names)}")
    runs = _tagged(client, found.experiment_id, ENTRY_TAG, REPORT)
    active = [run for run in runs if run.info.lifecycle_stage != "deleted"]
    if not active:
        raise Refusal(f"the experiment '{experiment}' holds no results from milbench.")
    places = [tempfile.mkdtemp(dir=folder) for _ in active]
    pairs = zip(reversed(active), places, strict=True)
    return [Path(_artifacts(run, uri).download_artifacts(part, place)) for run, place in pairs]


def _artifacts(run: Run, uri: str) -> ArtifactRepository:
    # The client remembers locations by run id, and would send a copied folder's to the original.
    return get_artifact_repository(run.info.artifact_uri, tracking_uri=uri)


def _move_artifacts(database: Path, location: str | None) -> None:
    """MLflow stores absolute paths, and has no call to mend them once the folder has moved."""
    with closing(sqlite3.connect(database)) as connection, connection:
        ours = (
            "SELECT artifact_location FROM experiments WHERE artifact_location LIKE '%/mlartifacts'"
        )
        for (old,) in set(connection.execute(ours)) - {(location,)}:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                connection.execute(
                    f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, location)
                )


def _fill(client: MlflowClient, run_id: str, tracked: Tracked) -> None:
    ended = _ms(tracked.started + tracked.seconds)
    metrics = [
        Metric(_metric_key(name), value, ended, 0) for name, value in tracked.metrics.items()
    ]
    for name, curve in tracked.curves.items():
        metrics += [Metric(name, value, ended, epoch) for epoch, value in enumerate(curve, 1)]
    params = [Param(name, value) for name, value in tracked.params.items()]
    client.log_batch(run_id, metrics, params, synchronous=True)
    client.set_terminated(run_id, "FAILED" if tracked.failure else "FINISHED", ended)


def _tagged(client: MlflowClient, experiment_id: str, tag: str, value: str) -> Iterator[Run]:
    token: Any = None
    while True:
        page = client.search_runs(
            [experiment_id], f"tags.`{tag}` = '{value}'", ViewType.ALL, 2000, page_token=token
        )
        yield from page
        if not (token := page.token):
            return


def _metric_key(name: str) -> str:
    """MLflow allows few characters here, and a class's name may hold any."""
    return re.sub(r"[^\w \-]", lambda match: f"_{ord(match[0]):x}_", name)[-250:]


def _ms(seconds: float) -> int:
    return int(seconds * 1000)
