"""The worker that keeps an encoder loaded and embeds whole slides."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2

from milbench.features import store, tile_files
from milbench.features.embedding import Embedder
from milbench.features.weights import EncoderSpec
from milbench.pipeline.workers.process import prepare_process
from milbench.runtime.work import Seat
from milbench.slides.reader import Slide
from milbench.storage import OutputFolder


@dataclass(frozen=True)
class EmbedJob:
    slide: Path
    tiles: str
    features: str
    encoder: str
    """These three are keys."""
    stain: tuple[Any, Any, Any] | None = None
    """The method, the slide's colours, and the reference's."""


class SlideEmbedder:
    def __init__(self, output: OutputFolder, spec: EncoderSpec, seat: Seat) -> None:
        prepare_process()
        cv2.setNumThreads(1)
        self.output, self.spec, self.seat = output, spec, seat
        self._embedder = lru_cache(1)(self._load)  # there are several where SimCLR is per split

    def __call__(self, job: EmbedJob) -> None:
        tiles = tile_files.require_tiles(self.output.tiles(job.tiles))
        embedder = self._embedder(job.encoder, tiles.size)
        component = self.spec.component
        notes = {
            "encoder": component.options.get("architecture", component.reference),
            "encoder_key": job.encoder,
            "precision": embedder.precision,
            "node": self.seat.node,
        }
        normalise = None
        if job.stain is not None:
            method, colours, reference = job.stain
            normalise = method.normaliser(colours, reference)
            notes |= {"stain": method.name, "stain_reference": json.dumps(reference)}
        with Slide(job.slide) as slide:
            view = slide.view(tiles.footprint, tiles.size, self.spec.shortcuts.decode == "rough")
            batches = embedder.embed(view.read, tiles.coords, normalise)
            store.write_features(
                self.output.features(job.features), batches, len(tiles.coords), tiles, notes
            )

    def _load(self, key: str, size: int) -> Embedder:
        encoder = self.spec.from_export(self.output.encoder(key))
        return Embedder(
            encoder, size, self.seat.device, self.seat.cores, self.spec.shortcuts.precision
        )
