"""The sections that compare configurations."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from milbench.analysis.ranks import ranks_across_datasets
from milbench.analysis.results import AXES, CONFIGURATION
from milbench.analysis.summary import Analysis, changed_entries, wins_and_losses
from milbench.analysis.variance import split_and_seed, variance_shares
from milbench.errors import some
from milbench.reporting import figures
from milbench.reporting.blocks import Plot, Section, Table
from milbench.reporting.dataset import DatasetView
from milbench.reporting.effects import MOST_LINES, cut, difference_cells, effects_plot
from milbench.reporting.text import (
    interval,
    mean_and_sd,
    metric_title,
    name_of,
    p_value,
    varying,
)
from milbench.training.classification import BY_PATIENT, MAIN_METRICS, lower_is_better

MOST_CURVES = 10
METHODS = {
    "corrected t": "Intervals allow for the overlap between splits (Nadeau and Bengio).",
    "bootstrap": "Intervals come from resampling the test patients, and do not cover retraining.",
}


def leaderboard(view: DatasetView) -> Section | None:
    ranked, scored = view.ranking, view.ranking.drop_nulls("mean")
    if scored.is_empty():
        return None
    summary = view.analysis.summary.filter(dataset=view.name)
    cells = summary.rows_by_key([*CONFIGURATION, "metric"], named=True, unique=True)
    others = [metric for metric in MAIN_METRICS if metric != view.metric][:2]
    shown = pl.DataFrame(
        {axis: row[axis] for axis in view.axes}
        | {"runs": row["n"], view.metric_title: mean_and_sd(row), "95% interval": interval(row)}
        | {"p against best": p_value(row["p_all_pairs"]) if place else ""}
        | {
            view.title_of(m): mean_and_sd(cells[*(row[c] for c in CONFIGURATION), m])
            for m in others
        }
        for place, row in enumerate(ranked.rows(named=True))
    )
    top = scored.head(MOST_LINES).with_columns(
        value="mean",
        marked=(pl.col("p_all_pairs").is_not_null() & ~pl.col("behind"))
        | (pl.int_range(pl.len()) == 0),
    )
    values = view.scores.group_by(CONFIGURATION, maintain_order=True).agg(runs="value")
    runs = top.join(values, CONFIGURATION, maintain_order="left")["runs"].to_list()
    text = (
        "Scores on held-out slides, as mean ± standard deviation over runs. "
        f"{METHODS[top['method'][0]]} "
        "Grey dots are single runs. A filled mark cannot be told apart from the best, after "
        "correcting for all pairs (max-t). Tests are paired, so they can separate "
        f"configurations whose intervals overlap.{cut(len(scored), 'best')}"
    )
    plot = Plot("leaderboard", partial(figures.intervals, top, view.metric_title, runs))
    return Section("Leaderboard", text, [plot, Table("leaderboard", shown, ranked)])


def effects(view: DatasetView) -> Section | None:
    tests = view.comparisons.with_columns(*changed_entries())
    if tests.is_empty():
        return None
    rows = tests.rows(named=True)
    changed = ["model" if row["axis"] == "tuning" else row["axis"] for row in rows]
    settings = [
        name_of(row, [axis for axis in view.axes if axis != own])
        for row, own in zip(rows, changed, strict=True)
    ]
    shown = pl.DataFrame(
        {"entry": row["entry"], "against": row["baseline"], "with": setting}
        | {"splits": row["splits"]}
        | difference_cells(row)
        for row, setting in zip(rows, settings, strict=True)
    )
    names = [f"{a} − {b}" + (f"  |  {c}" if c else "") for a, b, c in shown[:, :3].rows()]
    plot, how = effects_plot(view, "effects", tests.with_columns(name=pl.Series(names)))
    text = f"Each line changes one thing from its baseline, on the same splits and seeds. {how}"
    return Section("Paired effects", text, [plot, Table("effects", shown, tests)])


def score_map(view: DatasetView) -> Section | None:
    means = view.analysis.summary.filter(dataset=view.name, metric=view.metric).drop_nulls("mean")
    if means["augmentation"].n_unique() < 2:
        return None
    axes = [axis for axis in view.axes if axis != "augmentation"]
    named = [name_of(row, axes) for row in means.rows(named=True)]
    rows = list(dict.fromkeys(named))
    columns = means["augmentation"].unique(maintain_order=True).to_list()
    values = np.full((len(rows), len(columns)), np.nan)
    for name, (augmentation, mean) in zip(
        named, means.select("augmentation", "mean").rows(), strict=True
    ):
        values[rows.index(name), columns.index(augmentation)] = mean
    title = f"mean {view.metric_title}"
    draw = partial(figures.score_map, values, rows, columns, title, lower_is_better(view.metric))
    return Section("Models × augmentations", "Darker is better.", [Plot("map", draw)])


def tally(view: DatasetView) -> Section | None:
    return _tally(view.comparisons, view.metric)


def variance(view: DatasetView) -> Section | None:
    if view.scores.is_empty() or not (shares := variance_shares(view.scores)):
        return None
    text = "How the differences between single runs divide among their sources. "
    plot = Plot(
        "variance", partial(figures.shares, shares, f"share of the variance in {view.metric_title}")
    )
    parts = split_and_seed(view.scores).drop_nulls()
    if parts.is_empty():
        return Section(
            "Variance",
            text + "It takes several splits and `seeds` to tell those two apart.",
            [plot],
        )
    split, seed = parts.select(pl.col("var_split", "var_seed").mean().sqrt()).row(0)
    text += (
        "Within a configuration, the split moves the score by a standard "
        f"deviation of {split:.3f}, "
        f"and the seed by {seed:.3f}."
    )
    shown = parts.select(
        *view.axes,
        pl.col("var_split").sqrt().alias("sd between splits"),
        pl.col("var_seed").sqrt().alias("sd between seeds"),
    )
    return Section("Variance", text, [plot, Table("variance", shown, parts)])


def all_metrics(view: DatasetView) -> Section | None:
    summary = view.analysis.summary.filter(dataset=view.name)
    cohort = view.results.cohort
    if cohort["patient_id"].n_unique() == len(cohort):
        summary = summary.filter(~pl.col("metric").str.starts_with(BY_PATIENT))
    cells = summary.rows_by_key(CONFIGURATION, named=True)
    shown = pl.DataFrame(
        {axis: row[axis] for axis in view.axes}
        | {
            view.title_of(own["metric"]): _with_count(own, row["n"])
            for own in cells[*(row[c] for c in CONFIGURATION)]
        }
        for row in view.ranking.rows(named=True)
    )
    text = (
        "Metrics count slides. Those by patient take the mean probabilities of a patient's slides."
    )
    table = Table("metrics", shown, view.results.with_positive_class(summary))
    return Section("All metrics", text, [table])


def across_datasets(analysis: Analysis) -> list[Section]:
    if len(analysis.results.datasets) < 2:
        return []
    sections = [_tally(analysis.comparisons, analysis.results.primary), *_training_sizes(analysis)]
    if found := ranks_across_datasets(analysis):
        datasets, ranks, test = found
        text = (
            f"Over {some(datasets)}, which share no slide or patient. Friedman's test "
            f"gives p = {p_value(test.p)}, "
            f"and is rough with few datasets. Mean ranks differ if they are more than "
            f"{test.critical_difference:.2f} apart (Nemenyi)."
        )
        sections.append(Section("Ranks", text, [Table("ranks", ranks)]))
    return [section for section in sections if section]


def _training_sizes(analysis: Analysis) -> Iterator[Section]:
    """For each dataset that has variants with fewer training slides."""
    results = analysis.results
    families = results.datasets.select("dataset", family=pl.coalesce("subset_of", "dataset"))
    sizes = results.runs.group_by(CONFIGURATION).agg(pl.col("n_train").mean())
    points = (
        analysis.ranking.drop_nulls("mean").join(families, "dataset").join(sizes, CONFIGURATION)
    )
    points = points.filter(pl.col("dataset").n_unique().over("family", *AXES) > 1)
    for (family,), rows in points.sort("family", *AXES, "n_train").group_by(
        "family", maintain_order=True
    ):
        axes, title = varying(rows), metric_title(results.primary)
        curves = rows.group_by(AXES, maintain_order=True).agg("n_train", "mean")
        curves = curves.sort(
            pl.col("mean").list.mean(), descending=not lower_is_better(results.primary)
        )
        lines = {
            name_of(r, axes): (r["n_train"], r["mean"])
            for r in curves.head(MOST_CURVES).rows(named=True)
        }
        table = rows.select(*axes, "dataset", "n_train", "mean", "ci_low", "ci_high")
        shown = table.with_columns(pl.col("n_train").round().cast(int))
        shown = shown.rename(
            {"n_train": "training slides", "mean": title, "ci_low": "95% from", "ci_high": "to"}
        )
        cut = f" The figure shows the {MOST_CURVES} best." if len(curves) > MOST_CURVES else ""
        plot = Plot(f"size-{family}", partial(figures.lines, {title: lines}, "training slides"))
        text = f"Every size is tested on the same slides.{cut}"
        yield Section(
            f"Training size in {family}", text, [plot, Table(f"size-{family}", shown, table)]
        )


def _tally(comparisons: pl.DataFrame, metric: str) -> Section | None:
    counts = wins_and_losses(comparisons, metric)
    if counts.is_empty():
        return None
    text = (
        "In how many settings each entry did better or worse than its baseline. Only the clear "
        "ones are significant, and settings that share slides are not independent."
    )
    shown = counts.rename(lambda name: name.replace("_", " "))
    return Section("Wins and losses", text, [Table("wins", shown, counts)])


def _with_count(row: dict[str, float], usual: int) -> str:
    return mean_and_sd(row) + (f" (n = {row['n']})" if row["n"] not in (0, usual) else "")
