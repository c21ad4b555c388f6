"""The command line: argument parsing and exit statuses."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from milbench.errors import Refusal, count
from milbench.pipeline.terminal import Terminal

if TYPE_CHECKING:
    from milbench.pipeline.outcome import Outcome

REFUSED, PARTLY_FAILED = 2, 3

app = typer.Typer(
    help="Benchmark multiple-instance learning on whole-slide images.\n\n"
    "Exit status: 0 all done; 2 refused before any work; 3 done, but some slides or runs failed.",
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
def check(study: Study) -> None:
    """Validate a study, its tables, files and weights, and print the plan."""
    from milbench.pipeline import study_commands

    with _refusals():
        _exit(study_commands.check(study, Terminal()))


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


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        typer.secho(f"Refused, for {count(len(refusal.problems), 'reason')}:", fg="red", err=True)
        for problem in refusal.problems:
            typer.echo(f"  - {problem}", err=True)
        raise typer.Exit(REFUSED) from None


def _exit(outcome: "Outcome") -> None:
    if outcome.failures:
        raise typer.Exit(PARTLY_FAILED)
