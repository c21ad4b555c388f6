"""The sections on what each entry does over all settings, and on differences that stay open."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import polars as pl

from milbench.analysis.intervals import SIGNIFICANCE
from milbench.analysis.paired import CORRECTED_T, PATIENTS, RETRAINING
from milbench.analysis.results import CONFIGURATION
from milbench.reporting import figures
from milbench.reporting.blocks import Plot, Section, Table
from milbench.reporting.dataset import DatasetView
from milbench.reporting.text import interval, number, p_value

MOST_LINES, MOST_PATIENTS = 30, 100_000
TESTS = {
    RETRAINING: "resample the patients, and add what retraining changes between runs",
    PATIENTS: "resample the test patients, and do not cover retraining",
    CORRECTED_T: "use the spread between splits alone (Nadeau and Bengio)",
}


def main_effects(view: DatasetView) -> Section | None:
    if (tests := effects_over_settings(view)).is_empty():
        return None
    shown = pl.DataFrame(
        {"axis": row["axis"], "entry": row["entry"], "against": row["baseline"]}
        | {"settings": row["settings"]}
        | difference_cells(row)
        | {"equivalent within": _within(row)}
        for row in tests.rows(named=True)
    )
    lines = tests.with_columns(name=pl.format("{} − {}", "entry", "baseline"))
    text = (
        "Does an entry help on the whole? Each line is its mean difference from the baseline, over "
        "all settings of the other axes that have both. It speaks for those settings only."
    )
    plot, how = effects_plot(view, "main-effects", lines)
    return Section("Main effects", f"{text} {how}", [plot, Table("main-effects", shown, tests)])


def ties(view: DatasetView) -> Section | None:
    if (tests := tied_with_best(view)).is_empty():
        return None
    shown = pl.DataFrame(
        {axis: row[axis] for axis in view.axes}
        | {"difference": number(row["difference"], "+"), "95% interval": interval(row, "+")}
        | {"equivalent within": _within(row)}
        | ({} if view.results.margin is None else {"p, equivalent": p_value(row["p_equivalent"])})
        | {"patients needed": about(row["patients_needed"])}
        | {"or splits": about(row["splits_needed"])}
        for row in tests.rows(named=True)
    )
    aim = "a winner" if view.results.margin is None else "a winner or equivalence"
    text = (
        "These cannot be told apart from the best, which does not make them equal to it. "
        "“Equivalent within” is the largest difference that the data leave open (two one-sided "
        f"tests at 5%, not corrected). A study of the size shown would find {aim} four times in "
        "five, if the difference seen is the true one; the best was picked after looking, so "
        "expect to need more. Splits are blank where this study does not show that more "
        "`repeats` would be enough."
    )
    return Section("Ties", text, [Table("ties", shown, tests)])


def effects_over_settings(view: DatasetView) -> pl.DataFrame:
    """An effect with one setting would only repeat its paired comparison."""
    tests = view.analysis.main_effects.filter(dataset=view.name, metric=view.metric)
    return tests.filter(pl.col("settings") > 1)


def tied_with_best(view: DatasetView) -> pl.DataFrame:
    """Best first."""
    tied = view.ranking.filter("complete", pl.col("p_all_pairs") >= SIGNIFICANCE)
    tests = view.analysis.against_best.drop_nulls("error")
    return tied.select(*CONFIGURATION, "name").join(tests, CONFIGURATION, maintain_order="left")


def difference_cells(row: Mapping[str, Any]) -> dict[str, str]:
    return {
        "difference": number(row["difference"], "+"),
        "95% interval": interval(row, "+"),
        "p": p_value(row["p"]),
        "p, corrected": p_value(row["p_holm"]),
    }


def effects_plot(view: DatasetView, name: str, tests: pl.DataFrame) -> tuple[Plot, str]:
    """Of tests that have a `name`, with the sentences that explain it."""
    lines = tests.with_columns(
        value="difference", marked=pl.col("p_holm").fill_null(1) < SIGNIFICANCE
    ).filter(pl.col("p").fill_null(1).rank("ordinal") <= MOST_LINES)
    used = [does for method, does in TESTS.items() if method in tests["method"]]
    text = (
        f"Tests {', or else '.join(used)}. "
        * bool(used)
        + "A filled mark is significant after Holm's correction; the intervals are not corrected. "
        f"Where a difference never varies, there is no test.{cut(len(tests), 'clearest')}"
    )
    title = f"difference in {view.metric_title}"
    return Plot(name, partial(figures.intervals, lines, title, zero_line=True)), text


def cut(total: int, kind: str) -> str:
    return f" The figure shows the {MOST_LINES} {kind} of {total}." if total > MOST_LINES else ""


def about(size: int | None) -> str:
    """Two digits, which is more than such an estimate is good for."""
    if size is None:
        return ""
    return (
        f"over {MOST_PATIENTS:,}" if size > MOST_PATIENTS else f"about {float(f'{size:.2g}'):,.0f}"
    )


def _within(row: Mapping[str, Any]) -> str:
    return "" if row["equivalent_within"] is None else f"±{number(row['equivalent_within'])}"
