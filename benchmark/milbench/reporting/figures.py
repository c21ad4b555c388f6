"""The report's figures. They take plain values, and draw under STYLE."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from milbench.analysis.predictions import CURVE_GRID
from milbench.reporting.overlay import LEGEND

BLUE, GREY, INK = "#1f6fb2", "#98a2ad", "#1c2530"
WIDTH, MOST_COLOURS = 9, 9
STYLE: Any = {
    "text.parse_math": False,  # users' names may hold $
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # else every drawing measures the axes anew to place their title
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "milbench",
    "pdf.fonttype": 42,  # journals ask for embedded TrueType
}


def intervals(
    rows: pl.DataFrame, title: str, runs: Sequence[Sequence[float]] = (), zero_line: bool = False
) -> Figure:
    """`name`, `value`, `ci_low`, `ci_high` and `marked` on each line, over its single runs."""
    figure = new_figure(0.7 + 0.28 * len(rows))
    axes = figure.subplots()
    places = np.arange(len(rows))
    if runs:
        heights = [
            place + np.linspace(-0.25, 0.25, len(own) + 2)[1:-1] for place, own in enumerate(runs)
        ]
        axes.scatter(
            np.concatenate(runs), np.concatenate(heights), 9, GREY, alpha=0.5, linewidths=0
        )
    colours = [BLUE if marked else INK for marked in rows["marked"]]
    axes.hlines(
        places, rows["ci_low"].to_numpy(), rows["ci_high"].to_numpy(), colours, linewidth=1.4
    )
    faces = [BLUE if marked else "white" for marked in rows["marked"]]
    axes.scatter(rows["value"].to_numpy(), places, 30, faces, edgecolors=colours, zorder=3)
    if zero_line:
        axes.axvline(0, color=GREY, linewidth=1, zorder=0)
    axes.set_yticks(places, [short(name, 70) for name in rows["name"]])
    axes.set(xlabel=title, ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", color="#eef0f3")
    axes.set_axisbelow(True)
    return figure


def score_map(
    values: np.ndarray, rows: Sequence[str], columns: Sequence[str], title: str, reverse: bool
) -> Figure:
    figure = new_figure(1.3 + 0.32 * len(rows), min(WIDTH + 3, 3.5 + 0.9 * len(columns)))
    axes = figure.subplots()
    texts = np.vectorize("{:.3f}".format)(values)
    cells(axes, values, rows, columns, "Blues_r" if reverse else "Blues", texts)
    axes.set_title(title)
    return figure


def shares(values: Mapping[str, float], title: str) -> Figure:
    figure = new_figure(0.7 + 0.26 * len(values), 6)
    axes = figure.subplots()
    bars = axes.barh(range(len(values)), list(values.values()), 0.65, color=BLUE)
    axes.bar_label(bars, fmt="{:.0%}", padding=3)
    axes.set_yticks(range(len(values)), [short(name) for name in values])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel=title, xlim=(0, 1.05), ylim=(len(values) - 0.5, -0.5))
    return figure


def roc_and_precision(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    figure = new_figure(4.2)
    roc, precision = figure.subplots(1, 2)
    roc.plot([0, 1], [0, 1], ":", color=GREY)
    for true_positive_rates, precisions in curves.values():
        roc.plot(np.r_[0, CURVE_GRID], np.r_[0, true_positive_rates])
        precision.plot(CURVE_GRID, precisions)
    roc.set(xlabel="false positive rate", ylabel="true positive rate")
    precision.set(xlabel="recall", ylabel="precision", ylim=(-0.05, 1.05))
    legend(figure, precision.lines, list(curves))
    return figure


def lines(
    panels: Mapping[str, Mapping[str, tuple[Sequence[float], Sequence[float]]]], x_title: str
) -> Figure:
    """Side by side, a panel for each y-axis title, each with the same named lines."""
    figure = new_figure(3.8, WIDTH if len(panels) > 1 else 7)
    grid = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, series) in zip(grid, panels.items(), strict=True):
        for x, y in series.values():
            axes.plot(x, y, marker="o" if len(x) < 12 else "", markersize=3)
        axes.set(xlabel=x_title, ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure, grid[0].lines, list(next(iter(panels.values()))))
    return figure


def violins(groups: Mapping[str, Sequence[float]], title: str) -> Figure:
    figure = new_figure(1 + 0.42 * len(groups), 7)
    axes, values = figure.subplots(), list(groups.values())
    shapes: Any = axes.violinplot(values, orientation="horizontal", showextrema=False, widths=0.9)
    for body in shapes["bodies"]:
        body.set_color(BLUE)
    names = [short(name) for name in groups]
    axes.boxplot(
        values,
        orientation="horizontal",
        tick_labels=names,
        widths=0.22,
        showfliers=False,
        medianprops={"color": INK},
    )
    axes.set(xlabel="cosine distance", title=short(title, 80))
    axes.invert_yaxis()
    return figure


def pictures(rows: Mapping[str, Sequence[tuple[np.ndarray, str]]]) -> Figure:
    """Heatmaps with their captions, in named rows."""
    figure = new_figure(0.2 + 2.9 * len(rows))
    grid = figure.subplots(len(rows), max(map(len, rows.values())), squeeze=False)
    for panels, (name, row) in zip(grid, rows.items(), strict=True):
        for axes, case in zip_longest(panels, row):
            axes.set(xticks=[], yticks=[], frame_on=False)
            if case:
                axes.imshow(case[0])
                axes.set_title(case[1])
        panels[0].set_ylabel(name, fontsize=11)
    percentile_bar(figure, grid)
    return figure


def percentile_bar(figure: Figure, panels: Any) -> None:
    scale = ScalarMappable(Normalize(0, 100), "viridis")
    figure.colorbar(scale, ax=panels, shrink=0.7, aspect=30, label=LEGEND)


def scatters(places: np.ndarray, columns: Mapping[str, Sequence[str]], title: str) -> Figure:
    """The same points in a panel for each column, coloured by its commonest values."""
    figure = new_figure(4.3, min(WIDTH + 1, 4.2 * len(columns)))
    size = float(np.clip(3000 / len(places), 3, 28))
    for axes, (name, values) in zip(
        figure.subplots(1, len(columns), squeeze=False)[0], columns.items(), strict=True
    ):
        shown = sorted(
            value for value, _ in Counter(filter(None, values)).most_common(MOST_COLOURS)
        )
        colours = {value: f"C{at + (at >= 7)}" for at, value in enumerate(shown)}  # C7 is grey
        shades = [colours.get(value, "#cfd4da") for value in values]
        axes.scatter(
            *places.T, size, shades, alpha=0.8, linewidths=0, rasterized=len(values) > 2000
        )
        axes.set(xticks=[], yticks=[], title=f"by {name}")
        handles = [Patch(color=colour, label=f" {short(v, 14)}") for v, colour in colours.items()]
        axes.legend(
            handles=handles,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            ncols=3,
            handlelength=0.8,
            columnspacing=0.8,
        )
    figure.suptitle(short(title, 80), fontsize=9)
    return figure


def cells(
    axes: Axes,
    values: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    colours: str,
    texts: np.ndarray,
    limits: tuple[float, float] | tuple[None, None] = (None, None),
) -> None:
    mesh = axes.pcolormesh(values, cmap=colours, vmin=limits[0], vmax=limits[1], edgecolors="white")
    if values.size <= 400:
        for (row, column), value in np.ndenumerate(values):
            if not np.isnan(value):
                ink = "white" if sum(mesh.to_rgba(value)[:3]) < 1.6 else INK
                axes.text(
                    column + 0.5, row + 0.5, texts[row, column], color=ink, ha="center", va="center"
                )
    slant: dict[str, Any] = {"rotation": 25, "ha": "right"} if max(map(len, columns)) > 12 else {}
    axes.set_xticks(np.arange(len(columns)) + 0.5, [short(name) for name in columns], **slant)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [short(name) for name in rows])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def new_figure(height: float, width: float = WIDTH) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    # matplotlib leaves out a label that starts with an underscore.
    labels = [f" {short(name, 60)}" for name in names]
    figure.legend(list(handles), labels, loc="outside lower center", ncols=2)


def short(name: str, length: int = 44) -> str:
    return name if len(name) <= length else f"{name[: length // 2]}…{name[-length // 2 :]}"
