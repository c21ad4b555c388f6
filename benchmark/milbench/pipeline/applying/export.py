"""`export`: a folder with one model and all that it needs, and nothing about any patient."""

import shutil
import uuid
from dataclasses import replace
from pathlib import Path

import polars as pl

from milbench.errors import Refusal, count, describe
from milbench.pipeline.applying.choice import Trained, choose, title
from milbench.pipeline.manifest import write_manifest
from milbench.pipeline.outcome import Outcome
from milbench.pipeline.records import WEIGHTS, read_map, write_map, write_record
from milbench.pipeline.terminal import Terminal
from milbench.selection import Selection
from milbench.storage import OutputFolder, intact, refuse_url, sealed, write_text

MLMODEL = """\
flavors:
  python_function:
    loader_module: milbench
    data: store
"""


def export(folder: Path, into: Path, selection: Selection, terminal: Terminal) -> Outcome:
    refuse_url(into)
    trained = choose(folder, selection, terminal)
    if into.is_file() or any(into.glob("*")):
        raise Refusal(f"{into} holds other files. Give a new or empty folder.")
    draft = into.absolute().with_name(f".{uuid.uuid4().hex}.part")
    try:
        _write(trained, OutputFolder(draft))
        draft.replace(into)
    except OSError as error:
        raise Refusal(f"cannot write {into} ({describe(error)})") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    terminal.say(f"{title(trained.configuration)}: {count(len(trained.runs), 'run')} in {into}")
    names = trained.configuration.names
    rows = [names | {"run_id": r.run_id, "split": r.split, "seed": r.seed} for r, _ in trained.runs]
    return Outcome(pl.DataFrame(rows))


def _write(trained: Trained, copy: OutputFolder) -> None:
    output, configuration, dataset = trained.output, trained.configuration, trained.dataset
    fitted = {run.split: configuration.fitted[run.split] for run, _ in trained.runs}
    encoders = list(
        filter(
            None, [configuration.encoder, dataset.type_classifier and dataset.type_classifier[0]]
        )
    )
    keys = {own.encoder_key for own in fitted.values()}
    keys |= {dataset.type_classifier[0].key} if dataset.type_classifier else set()
    files = [output.encoder(key) for key in keys if key]
    files += [output.run(run.key) / WEIGHTS for run, _ in trained.runs]
    for file in files:
        if not intact(file):
            raise Refusal(f"{file} is missing or damaged. Run the study again.")
        with sealed(copy.root / output.relative(file)) as temporary:
            shutil.copyfile(file, temporary)
    for run, record in trained.runs:
        write_record(copy.run(run.key), replace(record, test={}, files=[WEIGHTS], node=None))
    for source in {card.source for card in (configuration.model, *(e.network for e in encoders))}:
        if source and output.code(source).is_dir():
            shutil.copytree(output.code(source), copy.code(source))
    maps = [m for m in trained.manifest.maps if m.names.items() <= configuration.names.items()]
    for entry in maps:
        if known := read_map(output.root / entry.file):
            write_map(copy.root / entry.file, replace(known, places={}))
    runs = [run for run, _ in trained.runs]
    manifest = replace(
        trained.manifest,
        exported=True,
        device="auto",
        tracking_server=None,
        datasets={configuration.names["dataset"]: dataset.without_patients()},
        slides=[],
        configurations=[replace(configuration, runs=runs, fitted=fitted, gans={}, settings={})],
        distances=[],
        maps=maps,
        notices=[],
        settings={},  # they hold file names, such as that of a slide that is the stain reference
    )
    write_manifest(copy, manifest)
    write_text(copy.root / "MLmodel", MLMODEL)
