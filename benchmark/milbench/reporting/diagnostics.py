"""The sections that look behind the scores."""

import json
from collections.abc import Sequence
from functools import partial

import polars as pl

from milbench.analysis import predictions, sites
from milbench.analysis.results import CONFIGURATION
from milbench.cohort.imbalance import imbalance
from milbench.errors import count, some
from milbench.reporting import figures
from milbench.reporting.blocks import Plot, Section, Table
from milbench.reporting.dataset import DatasetView
from milbench.reporting.text import metric_title
from milbench.training.classification import lower_is_better

Line = tuple[Sequence[float], Sequence[float]]
MOST_SEARCHES_DRAWN = 8


def curves(view: DatasetView) -> Section | None:
    found = {name: c for name, own in view.leaders.items() if (c := predictions.mean_curves(own))}
    if not found:
        return None
    of = "each class against the rest" if view.positive is None else f"{view.positive} as positive"
    text = f"The leading configurations, averaged over runs, with {of}."
    plot = Plot("curves", partial(figures.roc_and_precision, found))
    return Section("ROC and precision-recall curves", text, [plot])


def search(view: DatasetView) -> Section | None:
    trials = view.results.trials
    if trials.is_empty():
        return None
    objective = view.results.settings["search.objective"]
    score = pl.when(pl.col("state") == "complete").then("score")
    so_far = (score.cum_min() if lower_is_better(objective) else score.cum_max()).forward_fill()
    best = trials.with_columns(best=so_far.over(*CONFIGURATION, "split"))
    means = best.group_by(*CONFIGURATION, "trial", maintain_order=True).agg(pl.col("best").mean())
    history = means.group_by(CONFIGURATION, maintain_order=True).agg("trial", "best")
    lines = {
        view.name_of(row): (row["trial"], row["best"])
        for row in history.head(MOST_SEARCHES_DRAWN).rows(named=True)
    }
    panels = {f"best validation {metric_title(objective)} so far": lines}
    blocks: list[Table | Plot] = [Plot("search-history", partial(figures.lines, panels, "trial"))]

    shares = view.results.importance.group_by("option").agg(pl.col("importance").mean())
    if len(shares) > 1:
        ordered = dict(shares.sort("importance", "option", descending=True).rows())
        title = "importance, averaged over the searches that tune the option"
        blocks.append(Plot("search-importance", partial(figures.shares, ordered, title)))
    chosen = view.results.runs.filter(seed=0).drop_nulls("chosen")
    choices = [
        {axis: row[axis] for axis in (*view.axes, "split")}
        | {
            option: f"{value:.3g}" if isinstance(value, float) else str(value)
            for option, value in json.loads(row["chosen"]).items()
        }
        for row in chosen.rows(named=True)
    ]
    blocks.append(Table("search-choices", pl.DataFrame(choices, infer_schema_length=None)))
    blocks.append(Table("search-trials", pl.DataFrame(), trials))
    states = some(
        f"{n} {state}" for state, n in trials["state"].value_counts().sort("state").rows()
    )
    text = (
        f"Each configuration and split had its own search, on that split's validation part: "
        f"{count(len(trials), 'trial')} in all ({states}). Only the choices below met a test part."
    )
    return Section("Search", text, blocks)


def distances(view: DatasetView) -> Section | None:
    found = view.results.distances
    if found.is_empty():
        return None
    blocks: list[Table | Plot] = []
    for (encoder, stain), rows in found.group_by("encoder", "stain", maintain_order=True):
        title = encoder if stain == "none" else f"{encoder} · {stain}"
        groups = dict(rows.select("group", "distances").rows())
        blocks.append(Plot(f"distances-{encoder}-{stain}", partial(figures.violins, groups, title)))
    values = pl.col("distances").list
    table = found.select(
        "encoder", "stain", "group", median=values.median(), mean=values.mean(), sd=values.std()
    )
    text = (
        "Between 10,000 random pairs of tiles in each group. Where the tiles of one slide are much "
        "closer than those of two, mixing across slides makes features that no slide has."
    )
    return Section("Distances between tiles", text, [*blocks, Table("distances", table)])


def cohort(view: DatasetView) -> Section | None:
    results = view.results
    tiles = results.slides.group_by("slide_id").agg(pl.col("tiles").max())
    table = (
        results.cohort.join(tiles, "slide_id")
        .group_by("label")
        .agg(
            slides=pl.len(),
            patients=pl.col("patient_id").n_unique(),
            usable=pl.col("tiles").count(),
            **{"median tiles": pl.col("tiles").median().round().cast(pl.Int64)},
        )
        .sort(
            pl.col("label").replace_strict(
                view.classes, range(len(view.classes)), default=len(view.classes)
            )
        )
    )
    n_train, n_val, n_test = results.runs.select(pl.col("n_train", "n_val", "n_test").mean()).row(0)
    text = (
        f"{count(results.runs['split'].n_unique(), 'split')}, with on "
        f"average {n_train:.0f} training, "
        f"{n_val:.0f} validation and {n_test:.0f} test slides."
    )
    if source := results.dataset(view.name)["external_for"]:
        text = f"An external test set: every model was trained on {source}."
    stains = some(results.runs["stain"].unique(maintain_order=True))
    text += f" Stain normalisation: {stains}."
    bags = results.cohort.unique("bag").filter(pl.col("label").is_in(view.classes))
    if uneven := imbalance(bags["label"]):
        text += f" {uneven} Accuracy then flatters a model; balanced accuracy does not."
    return Section("Cohort", text, [Table("cohort", table)])


def by_site(view: DatasetView) -> Section | None:
    table = sites.site_by_label(view.results.cohort, view.classes)
    if table.is_empty() or not view.leaders:
        return None
    metrics = sites.site_metrics(view.results)
    best = view.ranking.row(0, named=True)
    own = metrics.filter(**{column: best[column] for column in CONFIGURATION})
    recalls = (
        pl.col("recall").filter(label=c).first().alias(f"recall of {c}") for c in view.classes
    )
    scores = own.group_by("site").agg(*recalls, AUC=pl.col("site_auc").first())
    shown = table.join(scores, "site", "left", maintain_order="left")
    shown = shown.drop(name for name in shown.columns if shown[name].null_count() == len(shown))
    text = f"Patients at each site, and how {best['name']} did there. The CSV file has the rest."
    if (explained := sites.explained_variance(table)) is not None:
        text += f" The site explains {explained:.0%} of the label's variance."
    return Section("Sites", text, [Table("sites", shown, metrics)])


def cost(view: DatasetView) -> Section | None:
    table = view.results.runs.group_by(view.axes, maintain_order=True).agg(
        runs=pl.col("seconds").count(),
        **{
            "seconds per run": pl.col("seconds").mean(),
            "minutes in all": pl.col("seconds").sum() / 60,
        },
    )
    text = "Time on one worker, without embedding and search. Runs that were stacked share theirs."
    return Section("Cost", text, [Table("cost", table)])


def mean_by_epoch(curves: pl.DataFrame, loss: str) -> Line:
    epochs = pl.int_ranges(1, pl.col(loss).list.len() + 1).alias("epoch")
    points = curves.drop_nulls(loss).select(epochs, loss).explode("epoch", loss).drop_nulls()
    means = points.group_by("epoch").mean().sort("epoch")
    return means["epoch"].to_list(), means[loss].to_list()
