"""Describes results as MLflow runs."""

import uuid
from typing import Any

import polars as pl

from milbench.analysis.results import CONFIGURATION, Results
from milbench.pipeline.manifest import Manifest
from milbench.runtime.tracking import Tracked, copy_to_mlflow, sqlite_uri
from milbench.storage import OutputFolder, write_text


def track(
    output: OutputFolder,
    manifest: Manifest,
    results: Results,
    summary: pl.DataFrame,
    uri: str | None,
) -> None:
    finished = results.runs.filter(pl.col("status") != "pending")
    runs = finished.rows_by_key(CONFIGURATION, named=True)
    summaries = summary.drop_nulls("mean").rows_by_key(CONFIGURATION, named=True)
    parents = []
    for configuration in manifest.configurations:
        names = tuple(configuration.names[column] for column in CONFIGURATION)
        shown = " / ".join(configuration.names[c] for c in CONFIGURATION if c != "stain")
        params = configuration.names | configuration.settings
        # The number of seeds is left off the children, so that adding seeds keeps those there are.
        shared = {name: value for name, value in params.items() if name != "training.seeds"}
        if children := [_child(shown, shared, run, results) for run in runs.get(names, [])]:
            started = min(child.started for child in children)
            seconds = sum(child.seconds for child in children)
            metrics = _summary_metrics(summaries.get(names, []))
            parents.append(Tracked(shown, params, metrics, started, seconds, children=children))
    artifacts = None if uri else output.root / "mlartifacts"
    uri = uri or sqlite_uri(output.database)
    copy_to_mlflow(uri, manifest.experiment, artifacts, _folder_id(output), parents)


def _child(name: str, params: dict[str, str], run: dict[str, Any], results: Results) -> Tracked:
    own = {key: str(run[key]) for key in ("run_id", "split", "seed", "n_train", "n_test")}
    return Tracked(
        name=f"{name} / {run['split']} / seed {run['seed']}",
        params=params | own,
        metrics={metric: run[metric] for metric in results.metrics if run[metric] is not None},
        started=run["started"],
        seconds=run["seconds"],
        curves=results.curves[run["run_id"]],
        failure=run["reason"] if run["status"] == "failed" else None,
    )


def _summary_metrics(rows: list[dict[str, Any]]) -> dict[str, float]:
    return {
        f"{row['metric']}_{figure}": round(row[figure], 12)
        for row in rows
        for figure in ("mean", "sd", "ci_low", "ci_high", "n")
        if row[figure] is not None
    }


def _folder_id(output: OutputFolder) -> str:
    """Stays with the folder when it is moved."""
    path = output.store / "id"
    if not path.exists():
        write_text(path, uuid.uuid4().hex)
    return uuid.UUID(path.read_text()).hex
