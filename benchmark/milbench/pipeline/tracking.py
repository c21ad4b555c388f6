"""Describes results as MLflow runs, and reads them back."""

import json
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from milbench.analysis.results import CONFIGURATION, GAN_CHECKS, GAN_LOSSES, Results
from milbench.analysis.summary import Analysis
from milbench.errors import Refusal, describe
from milbench.pipeline.manifest import Manifest, without_password
from milbench.runtime import tracking
from milbench.runtime.ledger import Tracked
from milbench.storage import OutputFolder, content_key, write_text


def track(output: OutputFolder, manifest: Manifest, analysis: Analysis, uri: str | None) -> None:
    results = analysis.results
    finished = results.runs.filter(pl.col("status") != "pending").join(
        results.curves, "run_id", maintain_order="left"
    )
    runs = finished.rows_by_key(CONFIGURATION, named=True)
    summaries = analysis.summary.drop_nulls("mean").rows_by_key(CONFIGURATION, named=True)
    metrics = results.metrics
    parents = []
    for configuration in manifest.configurations:
        names = tuple(configuration.names[column] for column in CONFIGURATION)
        # The UI cuts long names short, so what differs most comes first.
        order = ("model", "augmentation", "encoder", "dataset")
        shown = " / ".join(configuration.names[column] for column in order)
        shown += "" if (stain := configuration.names["stain"]) == "none" else f" / {stain}"
        params = configuration.names | configuration.settings
        # The number of seeds is left off the children, so that adding seeds keeps those there are.
        shared = {name: value for name, value in params.items() if name != "training.seeds"}
        if children := [_child(shown, shared, run, metrics) for run in runs.get(names, [])]:
            started = min(child.started for child in children)
            seconds = sum(child.seconds for child in children)
            figures = _summary_figures(summaries.get(names, []))
            parents.append(Tracked(shown, params, figures, started, seconds, children=children))
    parents += map(_gan, results.gans.rows(named=True))

    with tempfile.TemporaryDirectory() as temporary:
        shutil.copy(output.report, folder := Path(temporary))
        (folder / "results").mkdir()
        results.save(folder / "results")
        owner = (folder_id(output) if uri else "this folder") + _study_tag(output, manifest.name)
        destination = tracking.Destination(uri, output.database, manifest.experiment, owner)
        tracking.copy_to_mlflow(destination, parents, folder)


def read_experiment(uri: str, experiment: str) -> list[Results]:
    """The results of each output folder that reports to an experiment."""
    with tempfile.TemporaryDirectory() as temporary:
        try:
            folders = tracking.download_reports(uri, experiment, "results", Path(temporary))
            return [Results.load(folder) for folder in folders]
        except Refusal:
            raise
        except Exception as error:  # each kind of tracking store has its own errors
            message = f"cannot read '{experiment}' from {uri} ({describe(error)})"
            raise Refusal(without_password(message)) from error


def _child(name: str, params: dict[str, str], run: dict[str, Any], metrics: list[str]) -> Tracked:
    own = {key: run[key] for key in ("run_id", "split", "seed", "n_train", "n_test")}
    own |= json.loads(run["chosen"] or "{}")
    return Tracked(
        name=f"{run['split']}, seed {run['seed']}: {name}",
        params=params | {key: str(value) for key, value in own.items()},
        metrics={metric: run[metric] for metric in metrics if run[metric] is not None},
        started=run["started"],
        seconds=run["seconds"],
        curves={loss: run[loss] or [] for loss in ("train_loss", "val_loss")},
        failure=run["reason"] if run["status"] == "failed" else None,
    )


def _gan(row: dict[str, Any]) -> Tracked:
    names = {key: row[key] for key in ("augmentation", "split", "encoder", "stain", "dataset")}
    checks = {check: row[check] for check in GAN_CHECKS if row[check] is not None}
    curves = {loss: row[loss] for loss in GAN_LOSSES}
    return Tracked(
        f"GAN of {' / '.join(names.values())}", names, checks, row["finished"], 0, curves
    )


def _summary_figures(rows: list[dict[str, Any]]) -> dict[str, float]:
    return {
        f"{row['metric']}_{figure}": row[figure]
        for row in rows
        for figure in ("mean", "sd", "ci_low", "ci_high", "n")
        if row[figure] is not None
    }


def _study_tag(output: OutputFolder, name: str) -> str:
    """Tells the runs of studies that share a folder apart."""
    first = output.first_study.read_text("utf-8") if output.first_study.exists() else name
    return "" if name == first else f" {content_key(name)}"


def folder_id(output: OutputFolder) -> str:
    """Stays with the folder when it is moved. A copy gets its own."""

    def stored(folder: OutputFolder) -> tuple[str, Path] | None:
        with suppress(OSError, ValueError, TypeError):
            identity, place = json.loads((folder.store / "id").read_bytes())
            return uuid.UUID(identity).hex, Path(place)
        return None

    own, identity = stored(output), uuid.uuid4().hex
    if own and (stored(OutputFolder(own[1])) != own or own[1].samefile(output.root)):
        identity = own[0]
    write_text(output.store / "id", json.dumps([identity, str(output.root)]))
    return identity
