"""Reads tiles for an encoder: on its own node, from a local copy, or on another node."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from milbench.slides.reader import DamagedRegion, Slide
from milbench.slides.tiling import Tiles
from milbench.storage import parts_of

Corner = tuple[int, int]
ReadSettings = tuple[Tiles, bool, Any]
"""The tiles' geometry, whether to decode roughly, and the stains."""
Part = tuple[np.ndarray, list[Corner]]
"""Tiles that are ready for the encoder, and the corners of those that are corrupt."""


class TileReader:
    """A corrupt tile comes out white, and its corner is added to `damaged`."""

    def __init__(
        self,
        path: Path,
        tiles: Tiles,
        rough: bool,
        stain: tuple[Any, Any, Any] | None,
        damaged: list[Corner],
    ) -> None:
        self._slide, self._damaged = Slide(path, tiles.colour_profile), damaged
        self._view = self._slide.view(tiles.footprint, tiles.size, rough)
        self.sequential = self._view.sequential
        self.normalise = stain[0].normaliser(*stain[1:]) if stain else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._slide.__exit__()

    def read(self, x: int, y: int, out: np.ndarray) -> None:
        try:
            self._view.read(x, y, out)
        except DamagedRegion:
            out[:] = 255
            self._damaged.append((x, y))

    def fill(self, corners: np.ndarray, pixels: np.ndarray) -> None:
        for (x, y), tile in zip(corners.tolist(), pixels, strict=True):
            self.read(x, y, tile)
        if self.normalise:
            self.normalise(pixels)


def read_remotely(path: Path, settings: ReadSettings, corners: np.ndarray) -> Part:
    pixels = np.empty((len(corners), settings[0].size, settings[0].size, 3), np.uint8)
    with TileReader(path, *settings, damaged := list[Corner]()) as reader:
        reader.fill(corners, pixels)
    return pixels, damaged


@contextmanager
def staged(path: Path, folder: Path) -> Iterator[Path]:
    """A copy of a slide. One long read is far quicker on network storage than many short ones."""
    folder.mkdir(parents=True, exist_ok=True)
    for lock in folder.glob("milbench-*.lock"):  # killed workers leave their copies
        with suppress(Timeout, OSError), FileLock(lock, blocking=False):
            _remove(lock)
    with FileLock(lock := folder / f"milbench-{uuid.uuid4().hex}.lock"):
        try:
            (own := lock.with_suffix("")).mkdir(mode=0o700)
            for part in parts_of(path):
                copy = own / part.relative_to(path.parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(part, copy)
            yield own / path.name
        finally:
            _remove(lock)


def _remove(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    lock.unlink(missing_ok=True)
