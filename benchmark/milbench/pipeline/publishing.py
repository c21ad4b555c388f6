"""The results stage: tables, report and MLflow, all rebuilt from the manifest and the store."""

import traceback
from importlib.metadata import version
from itertools import count
from pathlib import Path

import polars as pl
from filelock import FileLock

from milbench.analysis.results import CONFIGURATION
from milbench.analysis.summary import Analysis
from milbench.cohort.tables import write_csv
from milbench.errors import describe, disk_is_full
from milbench.pipeline.manifest import Manifest, without_password
from milbench.pipeline.results import gather_results, searches
from milbench.pipeline.terminal import Terminal
from milbench.reporting.exports import exported_files
from milbench.reporting.text import mean_and_sd, metric_title, name_of, varying
from milbench.runtime.jobs import halting_on_full_disk
from milbench.storage import (
    OutputFolder,
    atomic,
    content_key,
    is_ours,
    refuse_foreign,
    safe_name,
    write_text,
)
from milbench.storage.ownership import stored_manifest
from milbench.training.classification import lower_is_better

ROWS_SHOWN = 12
FAILURES_SHOWN = 20


def publish(
    output: OutputFolder,
    manifest: Manifest,
    terminal: Terminal,
    tracking_uri: str | None = None,
    rebuild: bool = True,
) -> Analysis:
    """Without `rebuild`, files that are up to date are left as they are."""
    # `milbench report` may be called while the study runs, and the database has one writer.
    with (
        halting_on_full_disk(),
        terminal.stage("Writing the results"),
        FileLock(output.store / "publish.lock"),
    ):
        analysis = Analysis(gather_results(output, manifest))
        state = content_key(
            output.manifest, analysis.results.runs.select("status", "started").rows()
        )
        marker = output.published
        whole = marker.exists() and all(path.exists() for path in output.tables)
        if rebuild or not whole or marker.read_text() != state:
            marker.unlink(missing_ok=True)
            write_outputs(output, analysis)
            _write_searches(output, manifest)
            write_text(marker, state)
        try:
            _track(output, manifest, analysis, tracking_uri or manifest.tracking_server, state)
        except Exception as error:  # a tracking fault never costs a result
            if disk_is_full(error):
                raise
            with output.log.open("a") as log:
                log.write(without_password(traceback.format_exc()))
            cause = without_password(describe(error))
            terminal.notices([f"MLflow is behind; the next command catches up ({cause})"])
    show_results(output, analysis, terminal)
    return analysis


def write_outputs(output: OutputFolder, analysis: Analysis) -> None:
    from milbench.reporting.page import write_report  # matplotlib, only if there is work for it

    results = analysis.results
    write_table(output.root / "results.parquet", results.with_positive_class(results.runs))
    write_table(output.root / "predictions.parquet", results.predictions)
    write_table(output.root / "splits.csv", results.splits)
    write_table(output.root / "slides.csv", results.slides)
    write_table(output.root / "summary.csv", results.with_positive_class(analysis.summary))
    write_table(output.root / "comparisons.csv", results.with_positive_class(analysis.comparisons))
    effects = results.with_positive_class(analysis.main_effects)
    write_table(output.root / "main_effects.csv", effects)
    write_report(output, analysis)


def remove_outputs(output: OutputFolder) -> None:
    for path in _written(output):
        path.unlink()


def set_other_study_aside(output: OutputFolder, name: str, terminal: Terminal) -> None:
    """Studies of different names may share a folder, and so its tiles, features and runs."""
    if (other := stored_manifest(output).get("name", name)) == name:
        return
    with FileLock(output.store / "publish.lock"):
        if not output.first_study.exists():
            write_text(output.first_study, other)
        names = (safe_name(other) + (f"-{n}" if n > 1 else "") for n in count(1))
        aside = output.set_aside(names, [*_written(output), output.manifest])
    terminal.say(
        f"This folder held the study '{other}'. Its report and tables are now in {aside}, and its "
        "MLflow runs stay as they are. Running it again brings it back, and trains nothing."
    )


def _written(output: OutputFolder) -> list[Path]:
    """What is rebuilt from the manifest and the store, as far as it is there."""
    there = filter(Path.exists, (*output.tables, output.optuna_journal))
    return [*(path for path in there if is_ours(output, path)), *exported_files(output.root)]


def write_table(path: Path, table: pl.DataFrame) -> None:
    with atomic(path) as temporary:
        if path.suffix == ".csv":
            write_csv(table, temporary)
        else:
            table.write_parquet(temporary)


def show_results(output: OutputFolder, analysis: Analysis, terminal: Terminal) -> None:
    results, ranked = analysis.results, analysis.ranking
    metrics = list(dict.fromkeys([results.primary, "auc", "balanced_accuracy"]))[:2]
    figures = analysis.summary.rows_by_key([*CONFIGURATION, "metric"], named=True, unique=True)
    shown = varying(ranked, CONFIGURATION)
    rows = (
        [*(row[column] for column in shown), row["n"]]
        + [mean_and_sd(figures[*(row[c] for c in CONFIGURATION), metric]) for metric in metrics]
        for row in ranked.group_by("dataset", maintain_order=True).head(ROWS_SHOWN).rows(named=True)
    )
    terminal.table([*shown, "runs", *(f"{metric_title(m)} ± sd" for m in metrics)], rows)
    show_failures(results.failures, terminal)
    terminal.say(f"Report: {output.report}")


def show_failures(failures: list[str], terminal: Terminal) -> None:
    for failure in failures[:FAILURES_SHOWN]:
        terminal.say(f"✗ {failure}", "red")
    if more := len(failures[FAILURES_SHOWN:]):
        terminal.say(f"✗ and {more} more, which slides.csv and the report list.", "red")


def _track(
    output: OutputFolder, manifest: Manifest, analysis: Analysis, uri: str | None, state: str
) -> None:
    """MLflow is slow to import, so it is left alone if the embedded database is up to date."""

    def stamp() -> str:
        database = output.database.stat()
        found = database.st_size, database.st_mtime_ns, str(output.root), version("mlflow")
        return content_key(state, output.report, found)

    marker = output.tracked
    needed = (marker, output.database, output.root / "mlartifacts")
    if uri or not all(path.exists() for path in needed) or marker.read_text() != stamp():
        from milbench.pipeline.tracking import track

        if not uri:
            refuse_foreign(output, output.database)
        marker.unlink(missing_ok=True)
        track(output, manifest, analysis, uri)
        if not uri:
            write_text(marker, stamp())


def _write_searches(output: OutputFolder, manifest: Manifest) -> None:
    minimise = lower_is_better(manifest.search_objective)
    studies = [
        (
            f"{name_of(each.names, CONFIGURATION)} · {split}",
            each.space,
            record.trials[: manifest.search_budget],
            minimise,
        )
        for each, split, record in searches(output, manifest)
    ]
    if studies:
        from milbench.runtime.search import write_journal

        write_journal(output.optuna_journal, studies)
