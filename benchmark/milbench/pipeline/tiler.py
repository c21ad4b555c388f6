"""The worker that digests and tiles slides. It needs no torch, and so starts quickly."""

from dataclasses import dataclass
from pathlib import Path

import cv2

from milbench.features import tile_files
from milbench.runtime.work import Seat
from milbench.slides.reader import Slide
from milbench.slides.tiling import Recipe, place_tiles
from milbench.storage import OutputFolder, file_digest


@dataclass(frozen=True)
class TileJob:
    path: Path
    digest: str | None
    recipe: Recipe


class Tiler:
    def __init__(self, output: OutputFolder, seat: Seat) -> None:
        cv2.setNumThreads(1)
        self.output, self.seat = output, seat

    def __call__(self, job: TileJob) -> str:
        """Store the slide's tile positions, and return its digest."""
        digest = job.digest or file_digest(job.path)
        key = job.recipe.key(digest)
        if tile_files.read_tiles(self.output.tiles(key)) is None:
            with Slide(job.path) as slide:
                mpp = slide.resolution(job.recipe.fallback_mpp)
                seed = [job.recipe.seed, int(digest, 16)]
                tiles = place_tiles(slide, mpp, job.recipe.tiling, seed)
            tile_files.write_tiles(self.output.tiles(key), tiles, self.seat.node)
        return digest
