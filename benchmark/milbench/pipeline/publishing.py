"""The results stage: tables, report and MLflow, all rebuilt from the manifest and the store."""

import traceback
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from filelock import FileLock

from milbench.analysis.results import CONFIGURATION, Results
from milbench.analysis.summary import compare, summarise
from milbench.cohort.tables import write_csv
from milbench.errors import describe
from milbench.pipeline.manifest import Manifest, without_password
from milbench.pipeline.results import gather_results
from milbench.pipeline.terminal import Terminal
from milbench.pipeline.tracking import track
from milbench.reporting.page import write_report
from milbench.reporting.text import METRIC_TITLES, mean_and_sd
from milbench.storage import OutputFolder, atomic

ROWS_SHOWN = 12
FAILURES_SHOWN = 20


@dataclass(frozen=True)
class Published:
    results: Results
    summary: pl.DataFrame


def publish(
    output: OutputFolder, manifest: Manifest, terminal: Terminal, tracking_uri: str | None = None
) -> Published:
    # `milbench report` may be called while the study runs, and the database has one writer.
    with FileLock(output.store / "publish.lock"):
        results = gather_results(output, manifest)
        summary = summarise(results.runs, results.metrics)
        comparisons = compare(results.runs, results.metrics)
        write_table(output.root / "results.parquet", results.runs)
        write_table(output.root / "predictions.parquet", results.predictions)
        write_table(output.root / "splits.csv", results.splits)
        write_table(output.root / "slides.csv", results.slides)
        write_table(output.root / "summary.csv", summary)
        write_table(output.root / "comparisons.csv", comparisons)
        write_report(output, results, summary)
        if tracking_uri or not manifest.tracking_server:
            try:
                track(output, manifest, results, summary, tracking_uri)
            except Exception as error:  # noqa: BLE001 - a tracking fault never costs a result
                with output.log.open("a") as log:
                    log.write(without_password(traceback.format_exc()))
                cause = without_password(describe(error))
                terminal.notices([f"MLflow is behind; the next run catches up ({cause})"])

    _show_best(results, summary, terminal)
    show_failures(results.failures, terminal)
    terminal.say(f"Report: {output.report}")
    return Published(results, summary)


def write_table(path: Path, table: pl.DataFrame) -> None:
    with atomic(path) as temporary:
        if path.suffix == ".csv":
            write_csv(table, temporary)
        else:
            table.write_parquet(temporary)


def show_failures(failures: list[str], terminal: Terminal) -> None:
    for failure in failures[:FAILURES_SHOWN]:
        terminal.say(f"✗ {failure}", "red")
    if more := len(failures[FAILURES_SHOWN:]):
        terminal.say(f"✗ and {more} more, which slides.csv and the report list.", "red")


def _show_best(results: Results, summary: pl.DataFrame, terminal: Terminal) -> None:
    metrics = results.metrics[:2]
    figures = summary.rows_by_key([*CONFIGURATION, "metric"], named=True, unique=True)
    ranked = summary.filter(metric=metrics[0]).sort(
        "dataset", "mean", descending=[False, True], nulls_last=True, maintain_order=True
    )
    if ranked.is_empty():
        return
    shown = [c for c in CONFIGURATION if c == "model" or ranked[c].n_unique() > 1]
    rows = (
        [row[column] for column in shown]
        + [row["n"]]
        + [mean_and_sd(figures.get((*(row[c] for c in CONFIGURATION), m))) for m in metrics]
        for row in ranked.group_by("dataset", maintain_order=True).head(ROWS_SHOWN).rows(named=True)
    )
    terminal.table([*shown, "runs", *(f"{METRIC_TITLES[m]} ± sd" for m in metrics)], rows)
