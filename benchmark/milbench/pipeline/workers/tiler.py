"""The workers that tile slides and estimate their stains. Without torch, they start quickly."""

import json
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from milbench.features import tile_files
from milbench.runtime.work import Seat
from milbench.slides.reader import Slide
from milbench.slides.stain import STAINS, Colours, sample_pixels
from milbench.slides.tiling import Recipe, place_tiles
from milbench.storage import OutputFolder, file_digest, write_text

TILES_FOR_STAINS = 64


@dataclass(frozen=True)
class TileJob:
    path: Path
    digest: str | None
    recipe: Recipe
    mpp: float


class Tiler:
    def __init__(self, output: OutputFolder, seat: Seat) -> None:
        cv2.setNumThreads(1)
        self.output, self.seat = output, seat

    def __call__(self, job: TileJob) -> str:
        """Store the slide's tile positions, and return its digest."""
        digest = job.digest or file_digest(job.path)
        key = job.recipe.key(digest, job.mpp)
        if tile_files.read_tiles(self.output.tiles(key)) is None:
            with Slide(job.path) as slide:
                seed = [job.recipe.seed, int(digest, 16)]
                tiles = place_tiles(slide, job.mpp, job.recipe.tiling, seed)
            tile_files.write_tiles(self.output.tiles(key), tiles, self.seat.node)
        return digest


@dataclass(frozen=True)
class StainJob:
    path: Path
    tiles: str
    method: str
    destination: Path


class StainEstimator:
    def __init__(self, output: OutputFolder, _: Seat) -> None:
        cv2.setNumThreads(1)
        self.output = output

    def __call__(self, job: StainJob) -> Colours | None:
        sample = sample_tiles(job.path, self.output.tiles(job.tiles), TILES_FOR_STAINS)
        colours = STAINS[job.method]().estimate(sample_pixels(sample))
        write_text(job.destination, json.dumps(colours))
        return colours


def sample_tiles(path: Path, tiles_file: Path, most: int) -> np.ndarray:
    """The pixels of some of a slide's tiles: always the same ones."""
    tiles = tile_files.require_tiles(tiles_file)
    rows = np.sort(np.random.default_rng(0).permutation(len(tiles.coords))[:most])
    sample = np.empty((len(rows), tiles.size, tiles.size, 3), np.uint8)
    with Slide(path) as slide:
        view = slide.view(tiles.footprint, tiles.size)
        for (x, y), tile in zip(tiles.coords[rows].tolist(), sample, strict=True):
            view.read(x, y, tile)
    return sample
