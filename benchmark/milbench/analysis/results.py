"""All that a study produced, as the statistics and the report take it."""

from dataclasses import dataclass

import polars as pl

from milbench.errors import count, some

CONFIGURATION = ["dataset", "encoder", "stain", "model", "augmentation"]
SLIDE_COLUMNS = {
    **dict.fromkeys(("dataset", "slide_id", "encoder", "stain", "status", "reason"), pl.String),
    "mpp": pl.Float64,
    "tiles": pl.Int64,
    "features": pl.String,
}


@dataclass(frozen=True, kw_only=True)
class Results:
    name: str
    runs: pl.DataFrame
    predictions: pl.DataFrame
    curves: dict[str, dict[str, list[float]]]
    """Each run's losses, by epoch."""
    slides: pl.DataFrame
    cohort: pl.DataFrame
    splits: pl.DataFrame
    metrics: list[str]
    """The columns of `runs` that are scores. The first is the primary one."""
    notices: list[str]
    settings: dict[str, str]

    @property
    def failures(self) -> list[str]:
        return slide_failures(self.slides) + run_failures(self.runs)


def slide_failures(slides: pl.DataFrame) -> list[str]:
    """One line for each cause."""
    failed = slides.filter(pl.col("status") != "ok")
    causes = failed.group_by("dataset", "reason", maintain_order=True)
    return [
        f"{dataset}: {count(len(names), 'slide')} left out ({some(names)}): {reason}"
        for dataset, reason, names in causes.agg(pl.col("slide_id").unique().sort()).rows()
    ]


def run_failures(runs: pl.DataFrame) -> list[str]:
    """One line for each configuration and cause."""
    failed = runs.filter(pl.col("status") != "ok")
    causes = failed.group_by(*CONFIGURATION, "status", "reason", maintain_order=True)
    splits = pl.col("split").unique(maintain_order=True)
    return [
        f"{dataset}, {encoder}, {model}, {augmentation}: {count(n, 'run')} {status} "
        f"({some(names, 5)}): {reason}"
        for dataset, encoder, _, model, augmentation, status, reason, n, names in causes.agg(
            pl.len(), splits
        ).rows()
    ]
