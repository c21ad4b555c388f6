"""The sections on what the models got wrong, and on how sure they were."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from milbench.analysis import calibration, predictions
from milbench.analysis.pooled import DRAWS, Pooled
from milbench.analysis.results import CONFIGURATION
from milbench.errors import count
from milbench.reporting import diagnostic_figures
from milbench.reporting.blocks import Plot, Section, Table
from milbench.reporting.dataset import DatasetView
from milbench.reporting.text import interval, number, p_value
from milbench.training.classification import BINARY_METRICS, CALIBRATION_BINS

WRONG_SLIDES_SHOWN = 10
FEWEST_SLIDES_IN_BIN = 5


def rates(view: DatasetView) -> Section | None:
    """Of two classes, for every configuration. Of more, for each class of the best one."""
    if not (ranked := view.pools_by_rank):
        return None
    if view.positive is None:
        ranked, of = ranked[:1], f"Of {ranked[0][0]['name']}, for each class against the rest"
    else:
        of = f"With {view.positive} as positive"
    rows = [rates for row, pool in ranked for rates in _rates(row, pool)]
    shown = pl.DataFrame(
        ({"class": row["class"]} if view.positive is None else {a: row[a] for a in view.axes})
        | {metric: with_interval(row[metric]._asdict()) for metric in BINARY_METRICS}
        for row in rows
    )
    data = pl.DataFrame(
        [
            {name: row[name] for name in (*CONFIGURATION, "class")}
            | {"metric": metric}
            | row[metric]._asdict()
            for row in rows
            for metric in BINARY_METRICS
        ]
    )
    text = (
        f"{of}: the mean over runs, with a 95% interval from {DRAWS:,} draws of the test patients, "
        "which does not cover retraining."
    )
    return Section("Sensitivity and specificity", text, [Table("sensitivity", shown, data)])


def with_interval(row: dict[str, Any]) -> str:
    return number(row["value"]) + ("" if row["ci_low"] is None else f" ({interval(row)})")


def _rates(row: dict[str, Any], pool: Pooled) -> Iterator[dict[str, Any]]:
    classes, positive = pool.scored.classes, pool.scored.positive
    for label in range(len(classes)) if positive is None else [positive]:
        own = {"sensitivity": pool.sensitivity(label), "specificity": pool.specificity(label)}
        yield row | {"class": classes[label]} | own


def reliability(view: DatasetView) -> Section | None:
    leading = [(row, pool) for row, pool in view.pools_by_rank if row["name"] in view.leaders]
    if not leading:
        return None
    curves, tables = {}, []
    for row, pool in leading:
        curve = calibration.reliability(pool.scored)
        fewest = FEWEST_SLIDES_IN_BIN * len(pool.bags) // len(set(pool.bags))
        curves[row["name"]] = curve, min(fewest, curve.predictions.max())
        names = pl.DataFrame({column: row[column] for column in CONFIGURATION})
        tables.append(names.join(pl.DataFrame(curve._asdict()), how="cross"))
    if view.positive is None:
        titles = "probability of the likeliest class", "share that is right"
        reading = "Below it, a model is too sure."
    else:
        titles = f"probability of class {view.positive}", "share that is of that class"
        reading = "A flatter curve is too sure, and a steeper one not sure enough."
    text = (
        f"The leading configurations, in {CALIBRATION_BINS} bins of probability; bins of under "
        f"{FEWEST_SLIDES_IN_BIN} slides are left out. On the diagonal, probabilities can be taken "
        f"at their word. {reading}"
    )
    plot = Plot("reliability", partial(diagnostic_figures.reliability, curves, *titles))
    table = Table("reliability", pl.DataFrame(), pl.concat(tables))
    return Section("Reliability", text, [plot, table])


def confusions(view: DatasetView) -> Section | None:
    if not view.leaders:
        return None
    answers = {*view.results.predictions["label"], *view.results.predictions["prediction"]}
    matrices, classes = {}, view.classes + sorted(answers - set(view.classes))
    for name, own in view.leaders.items():
        matrix = matrices[name] = np.zeros((len(classes),) * 2)
        counted = predictions.confusions(own).select("label", "prediction", "predictions")
        for label, called, size in counted.rows():
            matrix[classes.index(label), classes.index(called)] = size
    text = "What the leading configurations called each class: counts, and shares of the row."
    if any(own.predictions["slide_id"].is_duplicated().any() for own in view.leaders.values()):
        text += " A slide counts once for each run that tested it."
    blocks: list[Table | Plot] = [
        Plot("confusion", partial(diagnostic_figures.confusion_matrices, matrices, classes)),
        Table("confusion", pl.DataFrame(), predictions.confusions(view.results)),
    ]
    return Section("Confusions", text, blocks)


def slides_to_check(view: DatasetView) -> Section | None:
    if not view.leaders or (wrong := predictions.wrong_slides(view.results)).is_empty():
        return None
    shown = pl.DataFrame(
        {
            "slide": row["slide_id"],
            "label": row["label"],
            "probability of the label": _probability(row["p_label"]),
            "usually called": row["usually_called"],
            "probability of that": _probability(row["p_called"]),
            "runs wrong": f"{row['wrong']} of {row['predictions']}",
        }
        for row in wrong.head(WRONG_SLIDES_SHOWN).rows(named=True)
    )
    text = (
        "The most confidently wrong, by the mean probability that all runs gave the label. Their "
        "labels and scans are the first to check. The CSV file has the "
        f"{count(len(wrong), 'slide')} that any run got wrong."
    )
    return Section("Slides to check first", text, [Table("wrong-slides", shown, wrong)])


def _probability(p: float | None) -> str:
    return "" if p is None else ">0.999" if p > 0.999 else p_value(p)
