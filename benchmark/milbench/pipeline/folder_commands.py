"""What `report` and `ui` do with an output folder. Neither needs the slides, or torch."""

import time
import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from milbench.analysis.summary import Analysis
from milbench.errors import Refusal
from milbench.pipeline.manifest import read_manifest
from milbench.pipeline.outcome import Outcome
from milbench.pipeline.publishing import publish, show_results, write_outputs
from milbench.pipeline.sources import load_results
from milbench.pipeline.terminal import Terminal
from milbench.runtime.tracking import leaderboard_page, sqlite_uri
from milbench.runtime.ui import HOST, mlflow_ui
from milbench.storage import OutputFolder, refuse_url, write_text
from milbench.training.classification import lower_is_better

REPORT_FOLDER = "milbench-report"


def report(
    sources: Sequence[str | Path], mlflow: str | None, into: Path | None, terminal: Terminal
) -> Outcome:
    """One output folder is rebuilt in place. Anything else gets a folder of its own."""
    refuse_url(into or Path())
    if len(sources) == 1 and mlflow is None and into is None:
        output = OutputFolder(Path(sources[0]).resolve())
        analysis = publish(output, read_manifest(output), terminal)
    else:
        output = OutputFolder((into or Path(REPORT_FOLDER)).resolve())
        marker = output.root / ".milbench-report"
        if (
            output.root.exists() and not marker.exists() and any(output.root.glob("*"))
        ) or output.root.is_file():
            raise Refusal(f"{output.root} holds other files. Choose a new folder with --into.")
        analysis = Analysis(load_results(sources, mlflow))
        write_text(marker, "")
        write_outputs(output, analysis)
        show_results(output, analysis, terminal)
    return Outcome(analysis.summary, analysis.results.failures)


def ui(folder: Path, port: int, browser: bool, terminal: Terminal) -> None:
    output = OutputFolder(folder.resolve())
    manifest = read_manifest(output)
    if manifest.tracking_server:
        raise Refusal(f"this study is tracked at {manifest.tracking_server}. Open the UI there.")
    publish(output, manifest, Terminal(quiet=True), rebuild=False)  # the study may still be running
    uri, metric = sqlite_uri(output.database), manifest.primary
    page = leaderboard_page(uri, manifest.experiment, metric, lower_is_better(metric))
    with mlflow_ui(uri, port, output.log) as server:
        address = f"http://{HOST}:{port}{page}"
        terminal.say(f"The MLflow UI runs until Ctrl-C, at\n{address}")
        if browser:
            webbrowser.open(address)
        with suppress(KeyboardInterrupt):
            while server.poll() is None:  # under polars, Ctrl-C cannot break a plain wait
                time.sleep(0.2)
