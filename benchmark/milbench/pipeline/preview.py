"""`check --preview`: what would be tiled, and what embedding it would cost. Nothing is stored."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta

import cv2
import torch
from rich.filesize import decimal

from milbench.errors import SlideError, count, describe
from milbench.features.embedding import Embedder
from milbench.features.weights import EncoderSpec
from milbench.pipeline.terminal import Terminal
from milbench.reporting.contact_sheet import Card, odd_first, write_contact_sheet
from milbench.runtime.allotment import allotted_cores
from milbench.runtime.cuda import try_gpu
from milbench.slides.reader import Slide
from milbench.slides.tiling import Tiles, survey
from milbench.study.inventory import Source
from milbench.study.plan import Plan
from milbench.study.schema import Entry

MAX_THREADS = 8  # each holds an overview and its masks
SAMPLE_SLIDES, SAMPLE_TILES, SAMPLE_SECONDS = 3, 1024, 3.0
COORDINATE_BYTES = 16
HEADER = ("encoder", "tiles to embed", "tiles/s", "time", "disk")


def preview(plan: Plan, terminal: Terminal) -> None:
    sources = [source for source in plan.inventory.sources.values() if source.recipe]
    if not sources:
        terminal.say("There is nothing to preview, because no dataset has slides.")
        return
    # Tile counts are compared within a dataset, so an encoder's own tiles go by another name.
    tiled = {f" for {label}": own for label, own in plan.retiled.items()} | {"": plan.datasets}
    names = {
        source: (slide, name + whose)
        for whose, datasets in tiled.items()
        for name, dataset in reversed(datasets.items())
        for slide, source in dataset.sources.items()
    }
    cards: dict[Source, Card] = {}
    samples: dict[Source, Tiles] = {}
    sampled = set(sources[:: max(1, len(sources) // (4 * SAMPLE_SLIDES))])

    def look(source: Source) -> tuple[Card, Tiles | None]:
        return _look(source, *names.get(source, (source.path.name, "pretraining")))

    cores = allotted_cores()
    with _one_thread_each(), ThreadPoolExecutor(min(cores, MAX_THREADS)) as pool:
        with terminal.progress("Previewing", len(sources), "slides") as advance:
            for source, (card, tiles) in zip(sources, pool.map(look, sources), strict=True):
                cards[source] = card
                sizes = {each.size for each in samples.values()}
                if tiles and card.tiles and (source in sampled or tiles.size not in sizes):
                    samples[source] = replace(tiles, coords=tiles.coords[:SAMPLE_TILES].copy())
                advance(1)
        gpus = torch.cuda.device_count() * (
            plan.study.resources.device != "cpu" and try_gpu().usable
        )
        rows = [
            _estimate(plan, encoder, cards, samples, cores, gpus)
            for encoder in (plan.study.encoders if samples else ())
        ]
    basis = (
        f"Estimated for this machine's {count(gpus, 'GPU') if gpus else count(cores, 'core')}, "
        "from a few seconds on one. Tiling, stain normalisation and training come on top."
    )
    path, ordered = plan.study.output.preview, odd_first(list(cards.values()))
    write_contact_sheet(path, plan.study.name, ordered, [HEADER, *rows], basis)
    if rows:
        terminal.table(HEADER, rows)
        terminal.say(basis)
    odd = sum(bool(card.remarks) for card in ordered)
    first = f", with {count(odd, 'odd slide')} first" if odd else ""
    terminal.say(f"Masks and tiles{first}: {path}")


def _look(source: Source, name: str, dataset: str) -> tuple[Card, Tiles | None]:
    if source.status not in ("ok", "no tissue") or not source.mpp:
        return Card(name, dataset, source.reason), None
    recipe = source.recipe
    assert recipe is not None
    try:
        with Slide(source.path) as slide:
            seed = [recipe.seed, int(source.digest or "0", 16)]
            found = survey(slide, source.mpp, recipe.tiling, seed, recipe.outline)
            return Card.of(name, dataset, slide, found), found.tiles
    except Exception as error:  # noqa: BLE001 - as in a run, one slide never stops the others
        return Card(name, dataset, describe(error)), None


def _estimate(
    plan: Plan,
    encoder: Entry[EncoderSpec],
    cards: dict[Source, Card],
    samples: dict[Source, Tiles],
    cores: int,
    gpus: int,
) -> tuple[str, ...]:
    waiting = set()
    for features in (each for each in plan.feature_sets if each.encoder is encoder):
        stored = features.stored(plan.inventory)
        waiting |= {
            (source, features.stain.label, features.split)
            for name, source in features.slides.items()
            if name not in stored
        }
    tiles = sum(cards[source].tiles for source, *_ in waiting)
    if not tiles:
        return encoder.label, "0", "", "none", "none"
    own = plan.datasets_for(encoder).values()
    used = {source for dataset in own for source in dataset.sources.values()}
    samples = {source: each for source, each in samples.items() if source in used}
    readers = min(max(1, cores // gpus), plan.study.resources.readers_per_gpu) if gpus else 1
    seconds, row_bytes = _time(encoder.value, samples, "cuda" if gpus else "cpu", readers)
    if not seconds:
        return encoder.label, f"{tiles:,}", "", "no sample could be embedded", ""
    rate = min(gpus or cores, len(waiting)) / seconds
    duration = timedelta(seconds=round(tiles / rate))
    disk = decimal(tiles * (row_bytes + COORDINATE_BYTES))
    return encoder.label, f"{tiles:,}", f"{rate:,.1f}", str(duration), disk


def _time(
    spec: EncoderSpec, samples: dict[Source, Tiles], device: str, readers: int
) -> tuple[float, int]:
    """Seconds and bytes per tile, for one worker. The first batch, which warms up, is left out."""
    chosen = list(samples.items())[:: max(1, len(samples) // SAMPLE_SLIDES)][:SAMPLE_SLIDES]
    embedder, seconds, done, row_bytes = None, 0.0, 0, 0
    for source, tiles in chosen:
        with suppress(SlideError), Slide(source.path, tiles.colour_profile) as slide:
            view = slide.view(tiles.footprint, tiles.size, spec.shortcuts.decode == "rough")
            if embedder is None or embedder.size != tiles.size:
                precision = spec.shortcuts.precision
                embedder = Embedder(spec.from_source(), tiles.size, device, readers, precision)
                list(embedder.embed(view.read, tiles.coords[: embedder.batch_size], alone=True))
            # Whole calls, so that no thread still reads when the slide closes. They grow, so
            # that a fast device has batches to read ahead.
            start, step, until = 0, embedder.batch_size, seconds + SAMPLE_SECONDS / len(chosen)
            while start < len(tiles.coords) and seconds < until:
                started = time.perf_counter()
                corners = tiles.coords[start : start + step]
                batches = list(embedder.embed(view.read, corners, alone=view.sequential))
                seconds += time.perf_counter() - started
                done, row_bytes = done + sum(map(len, batches)), batches[0][0].nbytes
                start, step = start + step, 2 * step
    return seconds / max(done, 1), row_bytes


@contextmanager
def _one_thread_each() -> Iterator[None]:
    """As in the workers, but the caller's settings come back."""
    before = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        cv2.setNumThreads(before[1])
