"""Writes `report.html`: one file that needs no network and runs no script."""

import base64
import warnings
from pathlib import Path
from typing import Any

import matplotlib
import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined

from milbench.analysis.summary import Analysis
from milbench.errors import printable
from milbench.reporting import augmenting, comparing, diagnostics, looking
from milbench.reporting.blocks import Plot, Section, Table
from milbench.reporting.dataset import DatasetView
from milbench.reporting.effects import main_effects, ties
from milbench.reporting.exports import export_figure, export_table, exported_files
from milbench.reporting.figures import STYLE
from milbench.reporting.findings import findings
from milbench.reporting.text import number
from milbench.storage import OutputFolder, write_text

SECTIONS = (
    comparing.leaderboard,
    ties,
    main_effects,
    comparing.effects,
    comparing.score_map,
    comparing.tally,
    comparing.variance,
    diagnostics.curves,
    looking.other,
    diagnostics.mistakes,
    looking.cases,
    diagnostics.learning,
    augmenting.balancing,
    augmenting.gans,
    diagnostics.search,
    comparing.all_metrics,
    diagnostics.distances,
    looking.slide_map,
    diagnostics.cohort,
    diagnostics.by_site,
    diagnostics.cost,
)


def write_report(output: OutputFolder, analysis: Analysis) -> None:
    results = analysis.results
    views = [
        DatasetView(analysis, name)
        for name in analysis.configurations["dataset"].unique(maintain_order=True)
    ]
    settings = pl.DataFrame(list(results.settings.items()), ["setting", "value"], orient="row")
    chapters = [
        *((view.name, [found for make in SECTIONS if (found := make(view))]) for view in views),
        ("Across datasets", comparing.across_datasets(analysis)),
        ("Study", [Section("Settings and versions", "", [Table("settings", settings)])]),
    ]
    for path in exported_files(output.root):
        path.unlink()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables still show such names
        rendered = [
            (title, [(s, [_render(output.root, title, b) for b in s.blocks]) for s in sections])
            for title, sections in chapters
            if sections
        ]
    templates = Environment(
        loader=PackageLoader("milbench.reporting"), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("report.html").render(
        results=results, findings={view.name: findings(view) for view in views}, chapters=rendered
    )
    write_text(output.report, printable(page))


def _render(root: Path, chapter: str, block: Table | Plot) -> dict[str, Any]:
    """Export a block, and return what the page shows of it."""
    name = f"{chapter}-{block.name}"
    found: dict[str, Any] = {"name": block.name, "image": None, "table": None}
    if isinstance(block, Plot):
        files = export_figure(root, name, block.draw())
        found["image"] = base64.b64encode(files[0].read_bytes()).decode()
    else:
        data = block.shown if block.data is None else block.data
        shown = _as_text(block.shown)
        files = export_table(root, name, shown if shown.width else _as_text(data), data)
        found["table"] = None if shown.is_empty() else shown
    return found | {"files": [path.relative_to(root).as_posix() for path in files]}


def _as_text(table: pl.DataFrame) -> pl.DataFrame:
    def text(cell: object) -> str:
        return "" if cell is None else number(cell) if isinstance(cell, float) else str(cell)

    return pl.DataFrame([pl.Series(c.name, [text(x) for x in c], pl.String) for c in table])
