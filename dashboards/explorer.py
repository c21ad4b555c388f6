"""Explore a study's results.

marimo run dashboards/explorer.py -- --source OUTPUT
marimo run dashboards/explorer.py -- --source EXPERIMENT --mlflow URI
"""

import marimo

app = marimo.App(width="medium", app_title="milbench explorer")

with app.setup:
    from dataclasses import replace
    from io import BytesIO

    import marimo as mo
    import matplotlib
    import polars as pl

    from milbench import Refusal
    from milbench.analysis.predictions import wrong_slides
    from milbench.analysis.results import AXES
    from milbench.analysis.summary import Analysis
    from milbench.pipeline.sources import load_results
    from milbench.reporting import comparing
    from milbench.reporting.blocks import Plot
    from milbench.reporting.dataset import DatasetView
    from milbench.reporting.figures import STYLE
    from milbench.reporting.findings import findings
    from milbench.reporting.text import metric_title, with_code


@app.function
def paragraph(text):
    return mo.Html(f"<p>{with_code(text)}</p>")


@app.function
def table(frame):
    return mo.ui.table(frame, selection=None, show_column_summaries=False, show_data_types=False)


@app.function
def show(section):
    """One of the report's sections."""
    if section is None:
        return paragraph("There is nothing to show for this choice.")
    parts = [paragraph(section.text)]
    for block in section.blocks:
        if isinstance(block, Plot):
            with matplotlib.rc_context(STYLE):
                block.draw().savefig(image := BytesIO(), dpi=160)
            parts.append(mo.image(image, alt=section.title, style={"max-width": "900px"}))
        else:
            parts.append(table(block.shown))
    return mo.vstack(parts)


@app.cell
def _():
    source = mo.ui.text(str(mo.cli_args().get("source", "")), label="Output folder or experiment")
    uri = mo.ui.text(str(mo.cli_args().get("mlflow", "")), label="MLflow URI, for an experiment")
    mo.vstack([mo.md("# milbench explorer"), mo.hstack([source, uri], justify="start")])
    return source, uri


@app.cell
def _(source, uri):
    try:
        results = load_results([source.value] if source.value else [], uri.value or None)
    except Refusal as refusal:
        mo.stop(True, mo.callout(paragraph(str(refusal)), "warn"))
    _names = results.runs["dataset"].unique(maintain_order=True).to_list()
    dataset = mo.ui.dropdown(_names, _names[0], label="Dataset")
    return dataset, results


@app.cell
def _(dataset, results):
    _runs = results.runs.filter(dataset=dataset.value)
    _metrics = {
        metric_title(m): m for m in results.metrics if _runs[m].count() or m == results.primary
    }
    _entries = {axis: _runs[axis].unique(maintain_order=True).to_list() for axis in AXES}
    _entries = {axis: names for axis, names in _entries.items() if len(names) > 1}
    metric = mo.ui.dropdown(_metrics, metric_title(results.primary), label="Metric")
    filters = mo.ui.dictionary(
        {
            axis: mo.ui.multiselect(names, names, label=f"Show {axis}")
            for axis, names in _entries.items()
        }
    )
    baselines = mo.ui.dictionary(
        {axis: mo.ui.dropdown(names, label=f"Baseline {axis}") for axis, names in _entries.items()}
    )
    _rows = ([dataset, metric], list(filters.values()), list(baselines.values()))
    mo.vstack([mo.hstack(row, justify="start", wrap=True) for row in _rows])
    return baselines, filters, metric


@app.cell
def _(baselines, dataset, filters, metric, results):
    _kept = [pl.col(axis).is_in(names) for axis, names in filters.value.items()]
    _chosen = results.only(pl.col("dataset") == dataset.value, *_kept)
    mo.stop(_chosen.runs.is_empty(), paragraph("No run passes these filters."))
    _named = results.baselines | {axis: name for axis, name in baselines.value.items() if name}
    view = DatasetView(
        Analysis(replace(_chosen, primary=metric.value, baselines=_named)), dataset.value
    )
    _tabs = {
        "Leaderboard": show(comparing.leaderboard(view)),
        "Paired effects": show(comparing.effects(view)),
        "Variance": show(comparing.variance(view)),
        "Slides to check first": table(wrong_slides(view.results)),
    }
    _caution = "The corrections cover only what is shown. Report the metric that the study named."
    mo.vstack(
        [
            mo.callout(paragraph(" ".join(findings(view))), "info"),
            mo.ui.tabs(_tabs),
            paragraph(_caution),
        ]
    )
    return


if __name__ == "__main__":
    app.run()
