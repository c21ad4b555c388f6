"""The workers that keep an encoder loaded, and embed whole slides or their thumbnails."""

import json
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from milbench.features import store, tile_files
from milbench.features.embedding import Embedder
from milbench.features.weights import EncoderSpec
from milbench.pipeline.workers.process import prepare_process
from milbench.pipeline.workers.reader_pool import ReaderPool
from milbench.pipeline.workers.reading import Part, TileReader, read_remotely, staged
from milbench.runtime.work import Seat
from milbench.slides.reader import Slide
from milbench.slides.tiling import Tiles, Tiling
from milbench.storage import OutputFolder

THUMBNAIL_SIDE = 224
TILES_PER_REMOTE_READ = 256


@dataclass(frozen=True)
class EmbedJob:
    slide: Path
    tiling: Tiling
    tiles: str
    features: str
    encoder: str
    made_by: str
    """These four are keys."""
    stain: tuple[Any, Any, Any] | None = None
    """The method, the slide's colours, and the reference's."""


class SlideEmbedder:
    def __init__(
        self,
        output: OutputFolder,
        weights: OutputFolder,
        spec: EncoderSpec,
        staging: Path | None,
        seat: Seat,
    ) -> None:
        prepare_process(threads=seat.cores if seat.device == "cpu" else 1)
        cv2.setNumThreads(1)
        self.output, self.weights, self.spec = output, weights, spec
        self.staging, self.seat = staging, seat
        self._embedder = lru_cache(1)(self._load)  # there are several where SimCLR is per split
        self._pool = None
        if seat.device == "cuda" and seat.cores > 1 and not seat.spread:
            self._pool = ReaderPool(seat.cores)
            weakref.finalize(self, self._pool.close)

    def __call__(self, job: EmbedJob) -> dict[str, float]:
        """Returns the seconds that it took in all, and those spent waiting for tiles."""
        tiles = tile_files.require_tiles(self.output.tiles(job.tiles))
        embedder = self._embedder(job.encoder, tiles.size)
        started, waited = time.monotonic(), embedder.waited
        damaged: list[tuple[int, int]] = []

        def sound() -> Tiles:
            everywhere = sorted({*tiles.damaged, *damaged})
            job.tiling.check_damage(everywhere, len(tiles.coords) + len(tiles.damaged))
            return replace(tiles, damaged=everywhere)

        with ExitStack() as resources:
            batches = self._embed(embedder, job, tiles, damaged, resources)
            destination = self.output.features(job.features)
            store.write_embedded(destination, batches, tiles, sound, self._notes(job, embedder))
        return {"all": time.monotonic() - started, "waiting": embedder.waited - waited}

    def _embed(
        self,
        embedder: Embedder,
        job: EmbedJob,
        tiles: Tiles,
        damaged: list[tuple[int, int]],
        resources: ExitStack,
    ) -> Iterator[np.ndarray]:
        geometry = replace(tiles, coords=tiles.coords[:0])
        settings = geometry, self.spec.shortcuts.decode == "rough", job.stain
        path = job.slide
        reader = resources.enter_context(TileReader(path, *settings, damaged))

        def pixels_of(parts: Iterator[Part]) -> Iterator[np.ndarray]:
            for pixels, lost in parts:
                damaged.extend(lost)
                yield pixels

        if self.seat.spread and not reader.sequential:
            step = TILES_PER_REMOTE_READ
            corners = (tiles.coords[at : at + step] for at in range(0, len(tiles.coords), step))
            parts = self.seat.spread(partial(read_remotely, path, settings), corners)
            return embedder.embed_parts(pixels_of(parts))
        if self.staging:
            path = resources.enter_context(staged(path, self.staging))
            reader = resources.enter_context(TileReader(path, *settings, damaged))
        if self._pool and not reader.sequential:
            parts = resources.enter_context(closing(self._pool.read(path, settings, tiles.coords)))
            return embedder.embed_parts(pixels_of(parts))
        return embedder.embed(reader.read, tiles.coords, reader.normalise, reader.sequential)

    def _notes(self, job: EmbedJob, embedder: Embedder) -> dict[str, str]:
        notes = {
            "encoder": self.spec.name,
            "encoder_key": job.encoder,
            "recipe": json.dumps(self.spec.component.options, default=str),
            "made_by": job.made_by,
            "precision": embedder.precision,
            "node": self.seat.node,
        }
        if job.stain is not None:
            notes |= {"stain": job.stain[0].name, "stain_reference": json.dumps(job.stain[2])}
        return notes

    def _load(self, key: str, size: int) -> Embedder:
        encoder = self.spec.from_export(self.weights.encoder(key))
        return Embedder(
            encoder, size, self.seat.device, self.seat.cores, self.spec.shortcuts.precision
        )


class Thumbnailer:
    def __init__(self, spec: EncoderSpec, weights: Path, _: Seat) -> None:
        prepare_process()
        self.embedder = Embedder(spec.from_export(weights), THUMBNAIL_SIDE, precision="float32")

    def __call__(self, path: Path) -> list[float]:
        with Slide(path) as slide:
            picture = cv2.resize(slide.thumbnail(THUMBNAIL_SIDE), (THUMBNAIL_SIDE,) * 2)
        (features,) = self.embedder.encode([torch.from_numpy(picture)[None]])
        return features[0].astype(float).round(4).tolist()
