"""`heatmap`: where a model looked, as an overlay, the top tiles, and GeoJSON."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from milbench.cohort.files import slide_id
from milbench.errors import Refusal, SlideError, describe
from milbench.features.tile_files import read_tiles
from milbench.pipeline.applying.choice import Trained, choose, title
from milbench.pipeline.cases import bag_rows, slide_scores, stored_scores
from milbench.pipeline.manifest import RunEntry, read_manifest
from milbench.pipeline.outcome import Outcome
from milbench.pipeline.records import Record
from milbench.pipeline.terminal import Terminal
from milbench.reporting import heatmap as drawing
from milbench.reporting.overlay import percentiles
from milbench.selection import Selection
from milbench.slides.reader import Slide
from milbench.slides.tiling import Tiles
from milbench.storage import OutputFolder, file_digest, refuse_url, safe_name
from milbench.training.classification import OTHER, Scored

NO_PLACES = "its features have no level-0 coordinates, so there is nowhere to draw them."
SEEN = {"train": "TRAINED ON THIS PATIENT", "val": "VALIDATED ON THIS PATIENT"}


def heatmap(
    folder: Path,
    name: str,
    selection: Selection,
    slide_file: Path | None,
    into: Path | None,
    top: int,
    trust_code: bool,
    terminal: Terminal,
) -> Outcome:
    refuse_url(into or folder)
    if not 0 <= top <= drawing.MOST_TOP_TILES:
        raise Refusal(f"top must be from 0 to {drawing.MOST_TOP_TILES}.")
    listed = read_manifest(OutputFolder(folder.resolve())).datasets.values()
    name = name if any(name in dataset.slides for dataset in listed) else slide_id(name)
    trained = choose(folder, selection, terminal, name)
    output, dataset = trained.output, trained.dataset
    run, record, part = _run(trained, name, chosen=bool(selection.run or selection.split))
    bag = dataset.bag_of(name)
    rows = bag_rows(trained.manifest, trained.configuration, run.split, bag)
    if name not in rows:
        raise Refusal(f"{name} is in no bag. It failed, as slides.csv says, or is in no split.")
    row = rows[name]
    if (tiles := read_tiles(output.root / row["features"])) is None:
        raise Refusal(f"{name}: {NO_PLACES} For STAMP's, give the dataset an `mpp`.")
    members, scores = _scores(trained, run, record, bag, row, trust_code)
    scores = slide_scores(scores, rows, name)
    table, answer = tile_table(tiles, scores), _answer(trained, record, members)
    lines = [
        f"{name}: labelled {dataset.names[dataset.slides[name][1]]}, called {answer}",
        f"{title(trained.configuration)}, {run.split}, seed {run.seed}: {part}",
    ]
    if row.get("tumour"):
        table = table.with_columns(
            tumour=slide_scores(np.load(output.root / row["tumour"]), rows, name)
        )
        lines += _against_regions(table)
    path = _slide_file(output.root, row, slide_file)
    thumbnail = output.root / row["thumbnail"] if row.get("thumbnail") else None
    stem = (into or output.heatmaps) / safe_name(f"{name}-{run.run_id[:8]}", 200)
    try:
        files = draw(stem, path, thumbnail, tiles, table, lines, top)
    except (SlideError, OSError) as error:
        raise Refusal(f"cannot draw {name}: {describe(error)}") from error
    if path is None:
        terminal.notices(
            ["The slide is not at hand, so there are no top tiles. Give it with --slide."]
        )
    for line in (*lines, *map(str, files)):
        terminal.say(line)
    return Outcome(table)


def _answer(trained: Trained, record: Record, members: np.ndarray) -> str:
    decision = trained.configuration.decision
    verdict = record.judge(decision)(members[None])
    (called,) = verdict.calls
    answer = f"{trained.dataset.classes[called]}, p = {verdict.probabilities[0, called]:.3f}"
    return f"{OTHER} (nearest: {answer})" if verdict.is_other(decision.other)[0] else answer


def _run(trained: Trained, name: str, chosen: bool) -> tuple[RunEntry, Record, str]:
    """The first that tested the slide. One that did not is used only if it was asked for."""
    dataset = trained.dataset
    for run, record in trained.runs:
        if dataset.bag_of(name) in record.test:
            return run, record, "the patient was held out"
    if not chosen:
        raise Refusal(
            f"no finished run of {title(trained.configuration)} tested {name}. Choose one that did "
            "not with --split or --run."
        )
    run, record = trained.runs[0]
    patient = dataset.slides[name][0]
    parts = dataset.splits[run.split].items()
    part = next((part for slide, part in parts if dataset.slides[slide][0] == patient), "")
    return run, record, SEEN.get(part, "the patient was not trained on")


def _scores(
    trained: Trained, run: RunEntry, record: Record, bag: str, row: dict[str, Any], trust_code: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The members' class scores and the tiles' scores: as stored, if the run tested this bag."""
    if bag in record.test and (scores := stored_scores(trained.output, run.key, bag)) is not None:
        return np.array(record.test[bag]), scores
    from milbench.pipeline.applying.scoring import Scorer  # torch, only if there is work for it

    (found,) = Scorer(trained, trust_code)(run, record, [trained.output.root / row["bag"]])
    return found.members[0].double().numpy(), found.scores[0].numpy()


def tile_table(tiles: Tiles, scores: np.ndarray) -> pl.DataFrame:
    x, y = tiles.coords.T
    columns = {"x": x, "y": y, "score": scores.astype(float), "percentile": percentiles(scores)}
    return pl.DataFrame(columns).fill_nan(None)


def _against_regions(table: pl.DataFrame) -> list[str]:
    inside = (table["tumour"] >= 0.5).cast(int).to_numpy() * table["tumour"].is_not_nan().to_numpy()
    ranks = table["percentile"].fill_null(0).to_numpy()
    auc = Scored(inside, np.c_[np.ones_like(ranks), 1 + ranks], "ab", 1).metric("auc")[0]
    return [] if np.isnan(auc) else [f"Tile AUC against the drawn regions: {auc:.3f}"]


def _slide_file(root: Path, row: dict[str, Any], given: Path | None) -> Path | None:
    """The study's own file is used only if it still is what was embedded."""
    if given is not None and not given.exists():
        raise Refusal(f"{given} does not exist.")
    if not row["thumbnail"]:  # ready-made features
        return given
    path = given or root / row["file"]
    if path.exists() and file_digest(path) == row["digest"]:
        return path
    if given:
        raise Refusal(f"{given} is not the file that was embedded.")
    return None


def draw(
    stem: Path,
    path: Path | None,
    thumbnail: Path | None,
    tiles: Tiles,
    table: pl.DataFrame,
    lines: list[str],
    top: int,
) -> list[Path]:
    with ExitStack() as resources:
        slide = resources.enter_context(Slide(path, tiles.colour_profile)) if path else None
        return drawing.write_heatmap(stem, slide, thumbnail, tiles, table, lines, top)
