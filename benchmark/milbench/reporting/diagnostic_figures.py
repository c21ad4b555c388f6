"""The figures that look behind the scores. They take plain values, and draw under STYLE."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from milbench.analysis.calibration import Reliability
from milbench.reporting.figures import BLUE, GREY, INK, WIDTH, cells, legend, new_figure, short

MOST_CLASSES_WITH_SHARES = 8


def confusion_matrices(matrices: Mapping[str, np.ndarray], classes: Sequence[str]) -> Figure:
    """Counts, with a row per label. A cell is as dark as its share of the row."""
    names = [short(name, 16) for name in classes]
    side = max(2.2, 1 + 0.45 * min(len(classes), 18) + 0.06 * max(map(len, names)))
    across = max(1, min(len(matrices), int((WIDTH + 1) / side)))
    shown = list(matrices.items())[: 1 if across == 1 else None]
    across = 2 if (across, len(shown)) == (3, 4) else across
    figure, panels = _grid(len(shown), across, min(WIDTH / across, side + 0.6), side)
    for axes, (name, counts) in zip(panels, shown, strict=True):
        totals = counts.sum(1, keepdims=True)
        shares = counts / np.where(totals, totals, np.nan)
        form = "{:,.0f}\n{:.0%}" if len(classes) <= MOST_CLASSES_WITH_SHARES else "{:.0f}"
        texts = np.vectorize(form.format)(counts, shares)
        cells(axes, shares, names, names, "Blues", texts, limits=(0, 1))
        axes.set(title=_title(name), xlabel="predicted", ylabel="label")
    return figure


def reliability(curves: Mapping[str, tuple[Reliability, int]], about: str, outcome: str) -> Figure:
    """Each curve comes with the fewest predictions that make a point worth drawing."""
    figure = new_figure(4.2)
    diagram, histogram = figure.subplots(1, 2)
    diagram.plot([0, 1], [0, 1], ":", color=GREY)
    for (predicted, observed, sizes), fewest in curves.values():
        diagram.plot(predicted[sizes >= fewest], observed[sizes >= fewest], "o-", markersize=4)
        histogram.plot(predicted, sizes / sizes.sum(), "o-", markersize=4)
    about, limits = short(about), (-0.03, 1.03)
    diagram.set(xlabel=about, ylabel=short(outcome), xlim=limits, ylim=limits)
    histogram.set(xlabel=about, ylabel="share of the predictions", xlim=limits, ylim=(0, None))
    legend(figure, histogram.lines, list(curves))
    return figure


def learning(panels: Mapping[str, pl.DataFrame]) -> Figure:
    """Each panel's runs have `train_loss`, `val_loss` and the `epoch` that was tested."""
    across = min(len(panels), 3 if len(panels) in (5, 6, 9) else 4)
    figure, grid = _grid(len(panels), across, min(4.5, WIDTH / across), 2.3, 0.4)
    # Fixed margins, in inches: laying out a dozen panels takes longer than drawing them.
    width, height = figure.get_size_inches()
    figure.set_layout_engine(None)
    figure.subplots_adjust(
        0.6 / width, 0.8 / height, 1 - 0.15 / width, 1 - 0.4 / height, 0.27, 0.42
    )
    handles: dict[str, Line2D] = {}
    for place, (axes, (name, runs)) in enumerate(zip(grid, panels.items(), strict=True)):
        for training, validation, epoch in runs.select("train_loss", "val_loss", "epoch").rows():
            for title, losses, colour in (
                ("training", training, GREY),
                ("validation", validation, BLUE),
            ):
                if losses:
                    marker = "." if len(losses) == 1 else ""
                    epochs = range(1, len(losses) + 1)
                    (handles[title],) = axes.plot(epochs, losses, color=colour, lw=1, marker=marker)
            if epoch and epoch <= len(validation or ()):
                (handles["epoch tested"],) = axes.plot(
                    epoch, validation[epoch - 1], "o", color=INK, markersize=3, zorder=3
                )
        axes.set(title=_title(name), ylabel="" if place % across else "loss")
        axes.set_xlabel("epoch" if place >= len(panels) - across else "")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    figure.legend(list(handles.values()), list(handles), loc="lower center", ncols=3)
    return figure


def _grid(
    panels: int, across: int, width: float, height: float, below: float = 0
) -> tuple[Figure, list[Axes]]:
    down = -(-panels // across)
    figure = new_figure(down * height + below, across * width)
    places = figure.add_gridspec(down, across)
    return figure, [figure.add_subplot(places[place]) for place in range(panels)]


def _title(name: str) -> str:
    return textwrap.fill(short(name, 80), 30)
