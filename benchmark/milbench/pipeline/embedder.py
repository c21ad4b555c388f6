"""The worker that keeps an encoder loaded and embeds whole slides."""

from dataclasses import dataclass
from pathlib import Path

import cv2

from milbench.features import store, tile_files
from milbench.features.embedding import Embedder
from milbench.features.weights import EncoderSpec
from milbench.pipeline.process import prepare_process
from milbench.runtime.work import Seat
from milbench.slides.reader import Slide
from milbench.storage import OutputFolder


@dataclass(frozen=True)
class EmbedJob:
    slide: Path
    tiles: Path
    features: Path


class SlideEmbedder:
    def __init__(self, output: OutputFolder, spec: EncoderSpec, size: int, seat: Seat) -> None:
        prepare_process()
        cv2.setNumThreads(1)
        encoder = spec.from_export(output.encoder(spec.key))
        self.embedder = Embedder(encoder, size, seat.device, seat.cores, spec.shortcuts.precision)
        self.rough = spec.shortcuts.decode == "rough"
        self.notes = {
            "encoder": spec.component.options.get("architecture", spec.component.reference),
            "encoder_key": spec.key,
            "node": seat.node,
        }

    def __call__(self, job: EmbedJob) -> None:
        tiles = tile_files.read_tiles(job.tiles)
        if tiles is None:
            raise FileNotFoundError(f"this node cannot read {job.tiles}")
        with Slide(job.slide) as slide:
            view = slide.view(tiles.footprint, tiles.size, self.rough)
            batches = self.embedder.embed(view.read, tiles.coords)
            notes = self.notes | {"precision": self.embedder.precision}
            store.write_features(job.features, batches, len(tiles.coords), tiles, notes)
