"""The section on scores within groups of patients."""

from functools import partial

import polars as pl

from milbench.analysis.results import CONFIGURATION
from milbench.analysis.subgroups import EVERYONE, subgroup_scores
from milbench.reporting import figures
from milbench.reporting.blocks import Plot, Section, Table
from milbench.reporting.dataset import DatasetView
from milbench.reporting.mistakes import with_interval
from milbench.reporting.text import metric_title
from milbench.training.classification import BINARY_METRICS, BY_PATIENT, OTHER_METRICS

MOST_LINES = 30


def subgroups(view: DatasetView) -> Section | None:
    if view.results.subgroups.is_empty() or not view.pools_by_rank:
        return None
    main = view.metric.removeprefix(BY_PATIENT)
    main = "auc" if main in OTHER_METRICS else main
    metrics = list(dict.fromkeys([main, *(BINARY_METRICS if view.positive else ["accuracy"])]))
    best = view.pools_by_rank[0][0]
    names = {column: best[column] for column in CONFIGURATION}
    scores = subgroup_scores(view.results, view.pools, metrics, tuple(names.values()))
    own = scores.filter(**names)
    unit = (
        "slides"
        if (view.results.cohort["bag"] == view.results.cohort["slide_id"]).all()
        else "bags"
    )
    shown = pl.DataFrame(
        {"column": first["column"], "group": first["group"], "patients": first["patients"]}
        | {unit: first["bags"]}
        | ({"of them positive": first["positive"]} if view.positive else {})
        | {metric_title(row["metric"]): with_interval(row) for row in rows.rows(named=True)}
        for rows in own.partition_by("column", "group")
        for first in [rows.row(0, named=True)]
    )
    lines = own.filter(metric=main).drop_nulls("value").head(MOST_LINES)
    everyone = (pl.col("column") == EVERYONE) & (pl.col("group") == "")
    name = pl.when(everyone).then("column").otherwise(pl.format("{}: {}", "column", "group"))
    lines = lines.with_columns(name=pl.format("{} (n = {})", name, "patients"), marked=everyone)
    blocks: list[Table | Plot] = [Table("subgroups", shown, scores)]
    if not lines.is_empty():
        blocks.insert(0, Plot("subgroups", partial(figures.intervals, lines, view.title_of(main))))
    text = (
        f"How {best['name']} did in each group, with 95% intervals from resampling its n patients. "
        "The predictions of all runs are scored together, so the first line may differ a little "
        "from the leaderboard. The intervals are not corrected for the number of groups. "
        + "A score is undefined where a group lacks a class. " * bool(own["value"].null_count())
        + "The CSV file has the other configurations."
    )
    return Section("Subgroups", text, blocks)
