"""The commands as Python functions.

Each raises `Refusal` on bad input, before any work. Slides and runs that fail raise nothing:
see the `status` column. The libraries are imported on first use, to keep `import milbench` quick.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

    from milbench.pipeline.terminal import Terminal

DEMO_FOLDER = "milbench-demo"


def check(study: str | Path, *, quiet: bool = False) -> pl.DataFrame:
    """Validate a study, its tables, files and weights. Returns a row per configuration."""
    from milbench.pipeline import study_commands

    return study_commands.check(Path(study), _terminal(quiet)).table


def run(
    study: str | Path,
    *,
    address: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
) -> pl.DataFrame:
    """Compute whatever the study still lacks, and write its report. Returns a row per run."""
    from milbench.pipeline import study_commands

    return study_commands.run(Path(study), address, workers, _terminal(quiet)).table


def embed(
    study: str | Path,
    *,
    address: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
) -> pl.DataFrame:
    """Stop after the features. Returns a row per slide and encoder."""
    from milbench.pipeline import study_commands

    return study_commands.embed(Path(study), address, workers, _terminal(quiet)).table


def demo(
    folder: str | Path = DEMO_FOLDER, *, workers: int | None = None, quiet: bool = False
) -> pl.DataFrame:
    """Make a small synthetic cohort and run a study on it. Returns a row per run."""
    from milbench.pipeline.demo import write_demo

    return run(write_demo(Path(folder), _terminal(quiet)), workers=workers, quiet=quiet)


def search(
    study: str | Path,
    *,
    address: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
) -> pl.DataFrame:
    """Run the study, tune what its `search` section lists, and test the choices. A row per run."""
    from milbench.pipeline import study_commands

    return study_commands.run(Path(study), address, workers, _terminal(quiet), search=True).table


def report(
    *outputs: str | Path,
    mlflow: str | None = None,
    into: str | Path | None = None,
    quiet: bool = False,
) -> pl.DataFrame:
    """Rebuild an output folder's tables and report. Returns a row per configuration and metric.

    Several folders are combined, in the folder `into`. With a tracking URI as `mlflow`,
    `outputs` are the names of experiments.
    """
    from milbench.pipeline import folder_commands

    folder = None if into is None else Path(into)
    return folder_commands.report(outputs, mlflow, folder, _terminal(quiet)).table


def ui(output: str | Path, *, port: int = 5000, browser: bool = True) -> None:
    """Serve the MLflow UI of an output folder on loopback, until interrupted."""
    from milbench.pipeline import folder_commands

    folder_commands.ui(Path(output), port, browser, _terminal(quiet=False))


def list_(*, quiet: bool = True) -> pl.DataFrame:
    """A row per model, augmentation and kind of encoder, with its options."""
    from milbench.pipeline.catalogue import catalogue

    return catalogue(_terminal(quiet)).table


def _terminal(quiet: bool) -> Terminal:
    from milbench.pipeline.terminal import Terminal

    return Terminal(quiet)
