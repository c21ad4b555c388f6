"""The command line: argument parsing and exit statuses."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from milbench.errors import Halt, Refusal, count, printable
from milbench.pipeline.terminal import Terminal
from milbench.resources import Device
from milbench.selection import Selection

if TYPE_CHECKING:
    from milbench.pipeline.outcome import Outcome

HALTED, REFUSED, PARTLY_FAILED = 1, 2, 3

app = typer.Typer(
    help="Benchmark multiple-instance learning on whole-slide images.\n\n"
    "Exit status: 0 all done; 1 stopped, as by a full disk; 2 refused before any work; 3 done, "
    "but some slides or runs failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and so patients' data
)

Study = Annotated[Path, typer.Argument(help="A study's YAML file.")]
Output = Annotated[Path, typer.Argument(help="A study's output folder.")]
Address = Annotated[
    str | None, typer.Option(help="Join this Ray cluster ('auto' or HOST:PORT), not a private one.")
]
Workers = Annotated[int | None, typer.Option(min=1, help="The most jobs to run at once.")]
Trust = Annotated[
    bool, typer.Option("--trust-code", help="Run the stored code of a user's own model or encoder.")
]
WHICH = "Which runs (by default all, of the best configuration)"
Name = Annotated[str | None, typer.Option(help="As in the tables.", rich_help_panel=WHICH)]
Seed = Annotated[int | None, typer.Option(help="From 0.", rich_help_panel=WHICH)]
RunId = Annotated[str | None, typer.Option(help="A run_id, or its start.", rich_help_panel=WHICH)]


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where to put it.")] = Path("milbench-demo"),
    workers: Workers = None,
) -> None:
    """Make a small synthetic cohort of slides, and run a whole study on it."""
    from milbench.pipeline.demo import write_demo

    with _refusals():
        study = write_demo(folder, Terminal())
    run(study, workers=workers)


@app.command()
def init(
    labels: Annotated[Path, typer.Argument(help="A table with a row per slide.")],
    folder: Annotated[Path, typer.Argument(help="The slides or feature files.")],
    into: Annotated[Path, typer.Option(help="The file to write.")] = Path("study.yaml"),
) -> None:
    """Look at a label table and a folder, and write a study file to start from."""
    from milbench.pipeline import starter

    with _refusals():
        _exit(starter.init(labels, folder, into, Terminal()))


@app.command()
def check(
    study: Study,
    preview: Annotated[
        bool, typer.Option("--preview", help="Also draw masks and tiles, and estimate the cost.")
    ] = False,
) -> None:
    """Validate a study, its tables, files and weights, and print the plan."""
    from milbench.pipeline import study_commands

    with _refusals():
        _exit(study_commands.check(study, Terminal(), preview))


@app.command()
def run(study: Study, address: Address = None, workers: Workers = None) -> None:
    """Go from slides to a report. Run it again to resume, or after changing the study."""
    from milbench.pipeline import study_commands

    with _refusals():
        _exit(study_commands.run(study, address, workers, Terminal()))


@app.command()
def embed(study: Study, address: Address = None, workers: Workers = None) -> None:
    """Tile and embed the slides, and stop there."""
    from milbench.pipeline import study_commands

    with _refusals():
        _exit(study_commands.embed(study, address, workers, Terminal()))


@app.command()
def search(study: Study, address: Address = None, workers: Workers = None) -> None:
    """Run the study, tune what its `search` section lists, and test the choices."""
    from milbench.pipeline import study_commands

    with _refusals():
        _exit(study_commands.run(study, address, workers, Terminal(), search=True))


@app.command()
def report(
    outputs: Annotated[
        list[str], typer.Argument(help="Output folders; with --mlflow, experiments.")
    ],
    mlflow: Annotated[str | None, typer.Option(help="Read from this tracking URI.")] = None,
    into: Annotated[
        Path | None,
        typer.Option(
            help="Where a combined or MLflow report goes.", show_default="milbench-report"
        ),
    ] = None,
) -> None:
    """Rebuild the tables and the report, also while the study runs; or combine several."""
    from milbench.pipeline import folder_commands

    with _refusals():
        _exit(folder_commands.report(outputs, mlflow, into, Terminal()))


@app.command()
def status(output: Output) -> None:
    """Show how far a study has come, from another terminal or host."""
    from milbench.pipeline.status import status

    with _refusals():
        status(output, Terminal())


@app.command()
def predict(
    context: typer.Context,
    output: Annotated[Path, typer.Argument(help="A study's output folder, or an exported model.")],
    inputs: Annotated[list[Path], typer.Argument(help="Slides or features, or their folders.")],
    into: Annotated[
        Path, typer.Option(help="Gets predictions.csv, and keeps the features.")
    ] = Path("milbench-predictions"),
    table: Annotated[
        Path | None, typer.Option(help="The slides to use, with their patient_id, mpp or type.")
    ] = None,
    mpp: Annotated[float | None, typer.Option(help="µm/px of slides that state none.")] = None,
    regions: Annotated[
        Path | None, typer.Option(help="Drawn regions, if training was restricted to such.")
    ] = None,
    best: Annotated[
        int | None, typer.Option(help="Keep this many members of all runs, by validation loss.")
    ] = None,
    other: Annotated[
        str | None, typer.Option(help="The rule for Other, in place of the study's.")
    ] = None,
    heatmaps: Annotated[
        bool, typer.Option("--heatmaps", help="Also draw each slide's heatmap.")
    ] = False,
    device: Annotated[
        Device | None, typer.Option(show_default="cpu if the study said so, else auto")
    ] = None,
    trust_code: Trust = False,
    address: Address = None,
    workers: Workers = None,
    dataset: Name = None,
    encoder: Name = None,
    stain: Name = None,
    model: Name = None,
    augmentation: Name = None,
    split: Name = None,
    seed: Seed = None,
    run: RunId = None,
) -> None:
    """Score new slides or features, after the same preprocessing as in training."""
    from milbench.pipeline.applying import prediction

    with _refusals():
        request = prediction.Request(
            into=into,
            table=table,
            mpp=mpp,
            regions=regions,
            best=best,
            other=other,
            heatmaps=heatmaps,
            trust_code=trust_code,
            address=address,
            workers=workers,
            device=device,
        )
        _exit(prediction.predict(output, inputs, _selection(context), request, Terminal()))


@app.command()
def heatmap(
    context: typer.Context,
    output: Output,
    slide_id: Annotated[str, typer.Argument(help="A slide of the study.")],
    slide: Annotated[
        Path | None, typer.Option(help="Its file, if the study does not have it.")
    ] = None,
    into: Annotated[Path | None, typer.Option(show_default="OUTPUT/heatmaps")] = None,
    top: Annotated[int, typer.Option(help="How many of the top tiles to show.")] = 12,
    trust_code: Trust = False,
    dataset: Name = None,
    encoder: Name = None,
    stain: Name = None,
    model: Name = None,
    augmentation: Name = None,
    split: Name = None,
    seed: Seed = None,
    run: RunId = None,
) -> None:
    """Draw where a model looked, by a run that held the patient out."""
    from milbench.pipeline.applying.heatmaps import heatmap

    with _refusals():
        heatmap(output, slide_id, _selection(context), slide, into, top, trust_code, Terminal())


@app.command()
def export(
    context: typer.Context,
    output: Output,
    into: Annotated[Path, typer.Argument(help="A new folder.")],
    dataset: Name = None,
    encoder: Name = None,
    stain: Name = None,
    model: Name = None,
    augmentation: Name = None,
    split: Name = None,
    seed: Seed = None,
    run: RunId = None,
) -> None:
    """Copy a model into a folder of its own, which `predict` and MLflow can load."""
    from milbench.pipeline.applying.export import export

    with _refusals():
        export(output, into, _selection(context), Terminal())


@app.command()
def export_splits(
    output: Output,
    into: Annotated[Path, typer.Argument(help="Gets a folder for each dataset.")],
    format: Annotated[Literal["clam", "pathobench"], typer.Option()] = "clam",
) -> None:
    """Write a study's splits as CLAM or Patho-Bench reads them."""
    from milbench.pipeline.split_export import export_splits

    with _refusals():
        export_splits(output, into, format, Terminal())


@app.command()
def ui(
    output: Output,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
    browser: Annotated[bool, typer.Option(help="Open it in a browser.")] = True,
) -> None:
    """Open the MLflow UI, on loopback."""
    from milbench.pipeline import folder_commands

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server ends with us
    with _refusals():
        folder_commands.ui(output, port, browser, Terminal())


@app.command("list")
def list_() -> None:
    """Show the models, augmentations and encoders, with their options."""
    from milbench.pipeline.catalogue import catalogue

    catalogue(Terminal())


def _selection(context: typer.Context) -> Selection:
    return Selection(**{each.name: context.params[each.name] for each in fields(Selection)})


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        typer.secho(f"Refused, for {count(len(refusal.problems), 'reason')}:", fg="red", err=True)
        for problem in refusal.problems:
            typer.echo(f"  - {problem}", err=True)
        raise typer.Exit(REFUSED) from None
    except Halt as halt:
        typer.secho(f"Stopped: {printable(str(halt))}", fg="red", err=True)
        raise typer.Exit(HALTED) from None


def _exit(outcome: Outcome) -> None:
    if outcome.failures:
        raise typer.Exit(PARTLY_FAILED)
