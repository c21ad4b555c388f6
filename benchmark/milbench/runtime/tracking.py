"""Copies results to MLflow: a parent run per configuration, and a child per run.

The output folder is the record. Copying again adds what is new, finishes what was cut short,
and moves to MLflow's bin what an earlier form of the study left.
"""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode

from milbench.errors import Refusal, suggest
from milbench.runtime import embedded
from milbench.runtime.ledger import (
    ENTRY_TAG,
    LONGEST_NAME,
    OWNER_TAG,
    PARENT_TAG,
    Entered,
    Tracked,
    metric_key,
    reconcile,
)
from milbench.runtime.privacy import NO_REPORTING

os.environ.update(NO_REPORTING)  # MLflow reads these as it is imported
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # by default it tries for minutes
os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
# A connection that was kept would go on reading a database that has been replaced.
os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

REPORT = "report"
TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}


class Report(Tracked):
    """The run that holds the report, whatever that says."""

    @property
    def identity(self) -> str:
        return REPORT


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
    database, uri = destination.database, destination.uri
    with nullcontext(database) if uri else embedded.replaced(database, _has_our_schema) as copy:
        client = MlflowClient(uri or sqlite_uri(copy))
        experiment = _experiment(client, destination)
        remote = nullcontext(ClientLedger(client, experiment))
        with remote if uri else embedded.sql_ledger(copy, experiment) as ledger:
            runs = [*parents, Report(REPORT, {}, {}, time.time(), 0)]
            holder = reconcile(ledger, destination.owner, runs)[-1]
        for other in () if uri else client.search_experiments():
            if other.experiment_id != experiment:  # the study has changed its experiment
                with embedded.sql_ledger(copy, other.experiment_id) as earlier:
                    reconcile(earlier, destination.owner, [])
        _artifacts(client.get_run(holder), client.tracking_uri).log_artifacts(str(report))


class ClientLedger:
    def __init__(self, client: MlflowClient, experiment_id: str) -> None:
        self._client, self._experiment = client, experiment_id

    def entered(self, owner: str) -> dict[str, Entered]:
        return {
            run.data.tags[ENTRY_TAG]: Entered(
                run.info.run_id,
                run.data.tags.get(PARENT_TAG),
                run.info.lifecycle_stage == "deleted",
                run.info.status != "RUNNING",
            )
            for run in _tagged(self._client, self._experiment, OWNER_TAG, owner)
        }

    def create(self, tracked: Tracked, tags: dict[str, str]) -> str:
        name = tracked.name[:LONGEST_NAME]
        return self._client.create_run(self._experiment, tracked.span[0], tags, name).info.run_id

    def fill(self, run_id: str, tracked: Tracked) -> None:
        ended = tracked.span[1]
        metrics = [Metric(key, value, ended, step) for key, value, step in tracked.points()]
        params = [Param(name, value) for name, value in tracked.params.items()]
        self._client.log_batch(run_id, metrics, params, synchronous=True)
        self._client.set_terminated(run_id, tracked.status, ended)

    def set_parent(self, run_id: str, parent: str) -> None:
        self._client.set_tag(run_id, PARENT_TAG, parent)

    def set_deleted(self, run_id: str, deleted: bool) -> None:
        (self._client.delete_run if deleted else self._client.restore_run)(run_id)


def leaderboard_page(uri: str, experiment: str, metric: str, ascending: bool) -> str:
    """Where the UI lists the configurations, best first, and then their runs."""
    if (found := MlflowClient(uri).get_experiment_by_name(experiment)) is None:
        return ""
    view = {
        "workflowType": "machine_learning",
        "orderByKey": f"metrics.`{metric_key(metric)}_mean`",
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
    if not database.with_name("manifest.json").is_file():
        return _download(uri, experiment, part, folder)
    with embedded.local_copy(database) as copy:
        return _download(sqlite_uri(copy), experiment, part, folder)


def _download(uri: str, experiment: str, part: str, folder: Path) -> list[Path]:
    client = MlflowClient(uri)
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


def _has_our_schema(database: Path) -> bool:
    """Another version of MLflow may have written it."""
    try:
        MlflowClient(sqlite_uri(database))
    except MlflowException as error:
        if "schema" not in error.message:
            raise
        return False
    return True


def _experiment(client: MlflowClient, destination: Destination) -> str:
    if found := client.get_experiment_by_name(destination.experiment):
        if found.lifecycle_stage == "deleted":
            client.restore_experiment(found.experiment_id)
        return found.experiment_id
    # A database has no place of its own for artifacts, and MLflow would choose ./mlruns.
    served = client.tracking_uri.startswith(("http", "databricks"))
    location = None if served else embedded.artifact_root(destination.database)
    return client.create_experiment(destination.experiment, location, TRAINING_VIEW)


def _artifacts(run: Run, uri: str) -> ArtifactRepository:
    # The client remembers locations by run id, and would send a copied folder's to the original.
    return get_artifact_repository(run.info.artifact_uri, tracking_uri=uri)


def _tagged(client: MlflowClient, experiment_id: str, tag: str, value: str) -> Iterator[Run]:
    token: Any = None
    while True:
        page = client.search_runs(
            [experiment_id], f"tags.`{tag}` = '{value}'", ViewType.ALL, 2000, page_token=token
        )
        yield from page
        if not (token := page.token):
            return
