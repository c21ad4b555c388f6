"""What `report` and `ui` do with an output folder. Neither needs the slides, or torch."""

import time
import webbrowser
from contextlib import suppress
from pathlib import Path

from milbench.errors import Refusal
from milbench.pipeline.manifest import read_manifest
from milbench.pipeline.outcome import Outcome
from milbench.pipeline.publishing import publish
from milbench.pipeline.terminal import Terminal
from milbench.runtime.tracking import sqlite_uri
from milbench.runtime.ui import HOST, mlflow_ui
from milbench.storage import OutputFolder


def report(folder: Path, terminal: Terminal) -> Outcome:
    output = OutputFolder(folder.resolve())
    published = publish(output, read_manifest(output), terminal)
    return Outcome(published.summary, published.results.failures)


def ui(folder: Path, port: int, browser: bool, terminal: Terminal) -> None:
    output = OutputFolder(folder.resolve())
    manifest = read_manifest(output)
    if manifest.tracking_server:
        raise Refusal(f"this study is tracked at {manifest.tracking_server}. Open the UI there.")
    publish(output, manifest, Terminal(quiet=True))  # the study may still be running
    with mlflow_ui(sqlite_uri(output.database), port, output.log) as server:
        address = f"http://{HOST}:{port}"
        terminal.say(f"The MLflow UI is at {address}. Ctrl-C stops it.")
        if browser:
            webbrowser.open(address)
        with suppress(KeyboardInterrupt):
            while server.poll() is None:  # under polars, Ctrl-C cannot break a plain wait
                time.sleep(0.2)
