"""Writes `report.html`: one file that needs no network."""

import base64

import matplotlib
import polars as pl
from jinja2 import Environment, PackageLoader

from milbench.analysis.results import CONFIGURATION, Results
from milbench.reporting.figures import STYLE, runs_plot
from milbench.reporting.text import METRIC_TITLES, mean_and_sd
from milbench.storage import OutputFolder, atomic, write_text


def write_report(output: OutputFolder, results: Results, summary: pl.DataFrame) -> None:
    primary = results.metrics[0]
    cells = summary.rows_by_key([*CONFIGURATION, "metric"], named=True, unique=True)
    sections: list[object] = []
    for stale in output.root.glob("figures/runs-*.svg"):
        stale.unlink()
    for (dataset,), rows in summary.filter(metric=primary).group_by("dataset", maintain_order=True):
        ranked = rows.sort("mean", descending=True, nulls_last=True)
        path = output.root / "figures" / f"runs-{len(sections) + 1}.svg"
        with matplotlib.rc_context(STYLE), atomic(path) as temporary:
            runs_plot(results.runs, ranked, primary).savefig(temporary, format="svg")
        table = [
            [
                *row[1:-1],
                row[-1],
                *(mean_and_sd(cells.get((*row[:-1], m))) for m in results.metrics),
            ]
            for row in ranked.select(*CONFIGURATION, "n").rows()
        ]
        sections.append((dataset, table, base64.b64encode(path.read_bytes()).decode()))
    header = [*CONFIGURATION[1:], "runs", *(METRIC_TITLES[m] for m in results.metrics)]
    templates = Environment(loader=PackageLoader("milbench.reporting"), autoescape=True)
    page = templates.get_template("report.html")
    write_text(output.report, page.render(results=results, header=header, sections=sections))
