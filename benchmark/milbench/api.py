"""The commands as Python functions.

Each raises `Refusal` on bad input, before any work. Slides and runs that fail raise nothing:
see the `status` column. The libraries are imported on first use, to keep `import milbench` quick.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

from milbench.resources import Device
from milbench.selection import Selection

if TYPE_CHECKING:
    import polars as pl

    from milbench.pipeline.split_export import Format
    from milbench.pipeline.terminal import Terminal

DEMO_FOLDER = "milbench-demo"


class Choice(TypedDict, total=False):
    """Which runs to use, by their names in the tables. Of several configurations, the best."""

    dataset: str
    encoder: str
    stain: str
    model: str
    augmentation: str
    split: str
    seed: int
    run: str


def init(
    labels: str | Path, folder: str | Path, *, into: str | Path = "study.yaml", quiet: bool = False
) -> pl.DataFrame:
    """Write a study file for a label table and a folder of slides or features."""
    from milbench.pipeline import starter

    return starter.init(Path(labels), Path(folder), Path(into), _terminal(quiet)).table


def check(study: str | Path, *, preview: bool = False, quiet: bool = False) -> pl.DataFrame:
    """Validate a study, its tables, files and weights. Returns a row per configuration.

    `preview` also writes a contact sheet of masks and tiles, and estimates time and disk.
    """
    from milbench.pipeline import study_commands

    return study_commands.check(Path(study), _terminal(quiet), preview).table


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

    return folder_commands.report(outputs, mlflow, _path(into), _terminal(quiet)).table


def predict(
    output: str | Path,
    *inputs: str | Path,
    into: str | Path | None = None,
    table: str | Path | None = None,
    mpp: float | None = None,
    regions: str | Path | None = None,
    best: int | None = None,
    other: str | None = None,
    heatmaps: bool = False,
    device: Device | None = None,
    trust_code: bool = False,
    address: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
    **choice: Unpack[Choice],
) -> pl.DataFrame:
    """Score slides or feature files, or folders of them. Returns a row per slide.

    `output` is a study's output folder or an exported model. Without `into`, nothing is kept.
    """
    from milbench.pipeline.applying import prediction

    request = prediction.Request(
        into=_path(into),
        table=_path(table),
        mpp=mpp,
        regions=_path(regions),
        best=best,
        other=other,
        heatmaps=heatmaps,
        trust_code=trust_code,
        address=address,
        workers=workers,
        device=device,
    )
    given = [Path(each) for each in inputs]
    return prediction.predict(
        Path(output), given, Selection(**choice), request, _terminal(quiet)
    ).table


def heatmap(
    output: str | Path,
    slide_id: str,
    *,
    slide: str | Path | None = None,
    into: str | Path | None = None,
    top: int = 12,
    trust_code: bool = False,
    quiet: bool = False,
    **choice: Unpack[Choice],
) -> pl.DataFrame:
    """Draw where a model looked in one of the study's slides. Returns a row per tile."""
    from milbench.pipeline.applying import heatmaps

    settings = _path(slide), _path(into), top, trust_code, _terminal(quiet)
    return heatmaps.heatmap(Path(output), str(slide_id), Selection(**choice), *settings).table


def export(
    output: str | Path, into: str | Path, *, quiet: bool = False, **choice: Unpack[Choice]
) -> pl.DataFrame:
    """Copy a model into a folder that `predict` and MLflow can load. Returns a row per run."""
    from milbench.pipeline.applying import export

    return export.export(Path(output), Path(into), Selection(**choice), _terminal(quiet)).table


def export_splits(
    output: str | Path, into: str | Path, *, format: Format = "clam", quiet: bool = False
) -> pl.DataFrame:
    """Write a study's splits as CLAM or Patho-Bench reads them. Returns a row per split."""
    from milbench.pipeline import split_export

    return split_export.export_splits(Path(output), Path(into), format, _terminal(quiet)).table


def status(output: str | Path, *, quiet: bool = False) -> pl.DataFrame:
    """How far a study has come, also from another process or host. Returns one row."""
    from milbench.pipeline import status

    return status.status(Path(output), _terminal(quiet)).table


def ui(output: str | Path, *, port: int = 5000, browser: bool = True) -> None:
    """Serve the MLflow UI of an output folder on loopback, until interrupted."""
    from milbench.pipeline import folder_commands

    folder_commands.ui(Path(output), port, browser, _terminal(quiet=False))


def list_(*, quiet: bool = True) -> pl.DataFrame:
    """A row per model, augmentation and kind of encoder, with its options."""
    from milbench.pipeline.catalogue import catalogue

    return catalogue(_terminal(quiet)).table


def _path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path)


def _terminal(quiet: bool) -> Terminal:
    from milbench.pipeline.terminal import Terminal

    return Terminal(quiet)
