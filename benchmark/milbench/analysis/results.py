"""All that a study produced, as the statistics and the report take it."""

import json
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import polars as pl

from milbench.errors import Refusal, count, some
from milbench.training.classification import BY_PATIENT, metric_names

FORMAT = 1
CONFIGURATION = ["dataset", "encoder", "stain", "model", "augmentation"]
AXES = CONFIGURATION[1:]
GAN_LOSSES = ["discriminator_loss", "generator_loss"]
GAN_CHECKS = ["class_fidelity", "nearest_real", "spread", "neighbour_correlation"]
TUNED = " (tuned)"
SLIDE_COLUMNS = {
    **dict.fromkeys(("dataset", "slide_id", "encoder", "stain", "status", "reason"), pl.String),
    "mpp": pl.Float64,
    "tiles": pl.Int64,
    **dict.fromkeys(("features", "split", "type"), pl.String),
    "slide_mpp": pl.Float64,
    "mpp_from": pl.String,
    "damaged": pl.Int64,
    **dict.fromkeys(("thumbnail", "tumour", "file", "digest"), pl.String),
}
SUBGROUPS = dict.fromkeys(("dataset", "column", "group", "slide_id"), pl.String)
SETUPS = dict.fromkeys((*CONFIGURATION, "setup"), pl.String)


@dataclass(frozen=True, kw_only=True)
class Results:
    """Every frame but `predictions` and `curves`, which have `run_id`, has a column `dataset`."""

    name: str
    datasets: pl.DataFrame
    """classes, positive (an index), external_for, subset_of"""
    cohort: pl.DataFrame
    """slide_id, patient_id, label, site, type, and the bag that predictions name it by"""
    splits: pl.DataFrame
    slides: pl.DataFrame
    runs: pl.DataFrame
    predictions: pl.DataFrame
    curves: pl.DataFrame
    """train_loss and val_loss, as lists by epoch"""
    trials: pl.DataFrame
    """A row per trial of each search."""
    importance: pl.DataFrame
    """A row per option of each search."""
    distances: pl.DataFrame
    """A row per feature set and group of tile pairs."""
    gans: pl.DataFrame
    """A row per feature set, augmentation and split, with GAN_LOSSES and GAN_CHECKS."""
    versions: pl.DataFrame
    """A row per balanced configuration and class."""
    places: pl.DataFrame
    """A row per feature set and slide, with its x and y on a map."""
    cases: pl.DataFrame
    """A few right and wrong predictions, each with its heatmap as a JPEG."""
    subgroups: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=SUBGROUPS))
    """A row per column of the label table and slide."""
    setups: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=SETUPS))
    """A row per configuration, with its `Setup` as JSON."""
    primary: str = "auc"
    baselines: dict[str, str] = field(default_factory=dict)
    margin: float | None = None
    """In the primary metric. Two methods that differ by less are equivalent."""
    notices: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    definitions: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each of AXES, a key of each name's settings."""

    @property
    def metrics(self) -> list[str]:
        """The columns of `runs` that are scores, the primary one first."""
        names = [
            name for classes in self.datasets["classes"] for name in metric_names(classes, True)
        ]
        names = [self.primary, *names, *(BY_PATIENT + name for name in names)]
        return [name for name in dict.fromkeys(names) if name in self.runs.columns]

    @property
    def failures(self) -> list[str]:
        return slide_failures(self.slides) + run_failures(self.runs)

    @property
    def frames(self) -> dict[str, pl.DataFrame]:
        return {
            name: value for name, value in vars(self).items() if isinstance(value, pl.DataFrame)
        }

    def dataset(self, name: str) -> dict[str, Any]:
        return self.datasets.row(by_predicate=pl.col("dataset") == name, named=True)

    def with_positive_class(self, table: pl.DataFrame) -> pl.DataFrame:
        """Adds the class that sensitivity refers to in each row's dataset, if it has two."""
        name = pl.col("classes").list.get(pl.col("positive"))
        classes = self.datasets.select("dataset", positive_class=name)
        return table.join(classes, "dataset", "left", maintain_order="left")

    def only(self, *conditions: pl.Expr) -> Self:
        """The runs that meet conditions on the configuration's columns, and what goes with them."""
        runs = self.runs.filter(*conditions)
        kept = {
            name: frame.join(
                runs,
                [c for c in ("run_id", *CONFIGURATION) if c in frame.columns],
                "semi",
                maintain_order="left",
            )
            for name, frame in self.frames.items()
        }
        return replace(self, **kept)  # type: ignore[arg-type]

    def save(self, folder: Path) -> None:
        for name, frame in self.frames.items():
            frame.write_parquet(folder / f"{name}.parquet")
        rest = {name: value for name, value in vars(self).items() if name not in self.frames}
        (folder / "study.json").write_text(json.dumps(rest | {"format": FORMAT}))

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = {"margin": None} | json.loads((folder / "study.json").read_bytes())
        if stored.pop("format") > FORMAT:
            raise Refusal("a later milbench wrote these results. Upgrade milbench to open them.")
        # Results from an earlier release lack the frames that have a default.
        frames = {
            each.name: pl.read_parquet(path, glob=False)
            for each in fields(cls)
            for path in [folder / f"{each.name}.parquet"]
            if each.name not in stored and (each.default_factory is MISSING or path.exists())
        }
        return cls(**stored, **frames)  # type: ignore[arg-type]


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
