"""The sections on what augmentations did."""

from functools import partial

import polars as pl

from milbench.analysis.results import GAN_CHECKS, GAN_LOSSES
from milbench.reporting import figures
from milbench.reporting.blocks import Plot, Section, Table
from milbench.reporting.dataset import DatasetView
from milbench.reporting.diagnostics import mean_by_epoch
from milbench.reporting.text import name_of

MOST_GANS_DRAWN = 8


def balancing(view: DatasetView) -> Section | None:
    counts = view.results.versions
    if counts.is_empty():
        return None
    table = counts.select("augmentation", "label", "slides", "versions").unique(maintain_order=True)
    table = table.with_columns(bags=(pl.col("slides") * pl.col("versions")).round().cast(int))
    shown = table.rename(
        {"slides": "training slides", "versions": "versions of each", "bags": "bags per epoch"}
    )
    return Section(
        "Balancing", "On average, in the first split.", [Table("balancing", shown, table)]
    )


def gans(view: DatasetView) -> Section | None:
    fitted = view.results.gans
    if fitted.is_empty():
        return None
    by = [axis for axis in view.axes if axis in ("encoder", "stain")] + ["augmentation"]
    groups = list(fitted.group_by(by, maintain_order=True))[:MOST_GANS_DRAWN]
    panels = {
        loss.replace("_", " "): {
            name_of(dict(zip(by, key, strict=True)), by): mean_by_epoch(rows, loss)
            for key, rows in groups
        }
        for loss in GAN_LOSSES
    }
    means = fitted.group_by(by, maintain_order=True).agg(pl.col(GAN_CHECKS).mean())
    text = (
        "Means over the splits; arms that share a GAN share a line. Class fidelity is the share "
        "of generated maps that a classifier of "
        "real maps gives their class. The others are ratios to real maps, "
        "ideally 1: a low distance "
        "to the nearest real map means copying, and a low spread means collapse."
    )
    blocks: list[Table | Plot] = [
        Plot("gan-losses", partial(figures.lines, panels, "epoch")),
        Table(
            "gan-checks", means.rename(lambda name: name.replace("_", " ")), fitted.drop(GAN_LOSSES)
        ),
    ]
    return Section("GANs", text, blocks)
