"""Writes `report.html`: one file that needs no network and runs no script."""

import base64
import warnings
from pathlib import Path
from typing import Any

import matplotlib
import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined

from milbench.analysis.results import CONFIGURATION
from milbench.analysis.summary import Analysis
from milbench.errors import printable
from milbench.reporting import augmenting, comparing, diagnostics, looking, mistakes, training
from milbench.reporting.blocks import Plot, Prose, Section, Table
from milbench.reporting.cautions import cautions
from milbench.reporting.dataset import DatasetView
from milbench.reporting.effects import main_effects, ties
from milbench.reporting.exports import export_figure, export_prose, export_table, exported_files
from milbench.reporting.figures import STYLE
from milbench.reporting.findings import findings
from milbench.reporting.layout import LONG, side_by_side
from milbench.reporting.methods import methods
from milbench.reporting.subgroups import subgroups
from milbench.reporting.text import number, with_code
from milbench.storage import OutputFolder, write_text

PAGE_WIDTH = 118  # digits, in a window of 1,280 px
SECTIONS = (
    comparing.leaderboard,
    ties,
    main_effects,
    comparing.effects,
    comparing.score_map,
    comparing.tally,
    comparing.variance,
    diagnostics.curves,
    mistakes.rates,
    mistakes.reliability,
    mistakes.confusions,
    looking.other,
    subgroups,
    mistakes.slides_to_check,
    looking.cases,
    training.settings,
    training.learning,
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
    stated = [(name, value) for name, value in results.settings.items() if value != "None"]
    settings = pl.DataFrame(stated, ["setting", "value"], orient="row")
    about = (
        methods(analysis, views),
        Section("Settings and versions", "", [Table("settings", settings)]),
    )
    chapters = [
        *((view.name, [found for make in SECTIONS if (found := make(view))]) for view in views),
        ("Across datasets", comparing.across_datasets(analysis)),
        ("Study", list(filter(None, about))),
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
    templates.filters["with_code"] = with_code
    page = templates.get_template("report.html").render(
        results=results,
        notices=[*results.notices, *(line for view in views for line in cautions(view))],
        long=LONG,
        findings={view.name: findings(view) for view in views},
        chapters=rendered,
    )
    write_text(output.report, printable(page))


def _render(root: Path, chapter: str, block: Table | Plot | Prose) -> dict[str, Any]:
    """Export a block, and return what the page shows of it."""
    name = f"{chapter}-{block.name}"
    found: dict[str, Any] = {"name": block.name, "image": None, "tables": [], "prose": None}
    if isinstance(block, Plot):
        files = export_figure(root, name, block.draw())
        found["image"] = base64.b64encode(files[0].read_bytes()).decode()
    elif isinstance(block, Prose):
        files = export_prose(root, name, [*block.paragraphs, *block.references])
        found["prose"] = block
    else:
        data = block.shown if block.data is None else block.data
        shown = pl.DataFrame([column for column in _as_text(block.shown) if any(column)])
        alike = (c for c in CONFIGURATION if c in data and data[c].n_unique() == 1 and c != "model")
        files = export_table(root, name, shown if shown.width else _as_text(data.drop(alike)), data)
        found["tables"] = [] if shown.is_empty() else side_by_side(shown, PAGE_WIDTH)
    return found | {"files": [path.relative_to(root).as_posix() for path in files]}


def _as_text(table: pl.DataFrame) -> pl.DataFrame:
    def text(cell: object) -> str:
        return "" if cell is None else number(cell) if isinstance(cell, float) else str(cell)

    return pl.DataFrame([pl.Series(c.name, [text(x) for x in c], pl.String) for c in table])
