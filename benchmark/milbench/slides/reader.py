"""Opens a slide and reads it at any scale, whatever its format and its pyramid."""

import io
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from PIL import Image, ImageCms

from milbench.errors import SlideError
from milbench.slides import jpeg
from milbench.slides.backend import Backend, DamagedRegion, paste
from milbench.slides.formats import open_backend
from milbench.slides.stretched import StretchedBackend

# Pyramids go 1, 4.0001, 16.03: a level that is this much too coarse still counts as a match.
LEVEL_SLACK = 1.01
PLAUSIBLE_MPP = (0.05, 20.0)
SQUARE_SLACK = 0.05
MAX_SIDE = 2_000_000
BLOCK_PIXELS, BAND_ROWS = 2048, 256


def resolution(path: Path, stated: float, fallback: float | None) -> float:
    """A slide's own, if it states a plausible one."""
    if PLAUSIBLE_MPP[0] <= stated <= PLAUSIBLE_MPP[1]:
        return stated
    if fallback is not None:
        return fallback
    found = f"an impossible resolution of {stated:g} µm/px" if stated else "no resolution"
    raise SlideError(
        f"{path.name} states {found}. Give its µm/px as the dataset's `mpp`, in the label table "
        "with `columns: {mpp: ...}`, or to `predict` as --mpp."
    )


class Slide:
    """An open slide. Use it in a `with` block.

    With `colour_profile`, views are converted from the slide's ICC profile, if it has one, to sRGB.
    """

    def __init__(self, path: Path, colour_profile: bool = False) -> None:
        self.path, self._colour_profile = path, colour_profile
        with ExitStack() as resources:
            try:
                backend = open_backend(path, resources)
            except OSError as error:
                raise SlideError(f"{path.name} cannot be read: {error.strerror}.") from error
            fine, coarse = sorted(backend.mpp)
            if PLAUSIBLE_MPP[0] <= fine < coarse * (1 - SQUARE_SLACK) <= PLAUSIBLE_MPP[1]:
                backend = StretchedBackend(backend)
            self._backend = backend
            resources.callback(backend.close)
            self.width, self.height, _ = backend.levels[0]
            self._check_geometry()
            self._resources = resources.pop_all()
        self.stated_mpp = float(backend.mpp[0]) if math.isfinite(backend.mpp[0]) else 0.0
        """Microns per level-0 pixel, as the file has it; 0 if it has none."""
        self.objective, self.stretch = backend.objective, backend.stretch
        left, top, width, height = backend.bounds or (0, 0, self.width, self.height)
        self.offset = (left, top)
        self.scanned = (
            max(left, 0),
            max(top, 0),
            min(left + width, self.width),
            min(top + height, self.height),
        )
        """The left, top, right and bottom of what was scanned, on the canvas."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def _check_geometry(self) -> None:
        if max(self.width, self.height) > MAX_SIDE:
            raise SlideError(
                f"{self.path.name} has {self.width:,} × {self.height:,} pixels, and the limit is "
                f"{MAX_SIDE:,} a side. Split it, or export it at a lower magnification."
            )

    def corrections(self, footprint: int, size: int) -> str:
        """What sets such tiles apart from the pixels that the file's tags would give."""
        scale = footprint / size * LEVEL_SLACK
        found = self._backend.corrections.items()
        return ", ".join(sorted(name for name, least in found if max(scale, 1) >= least))

    def view(self, footprint: int, size: int, rough: bool = False) -> "View":
        """A reader of squares of `footprint` level-0 pixels, as `size` × `size` RGB.

        `rough` allows a JPEG level to be decoded at reduced scale.
        """
        level = self._level(footprint / size)
        direct, shrink = None, 1
        if (page := self._backend.page(level)) is not None and jpeg.readable(page):
            span = round(footprint / self._backend.levels[level].downsample)
            # Shrinking in two steps is not quite the same as in one.
            possible = [
                s for s in jpeg.SHRINK_FLAGS if s * size == span or (rough and s * size < span)
            ]
            shrink = max(possible, default=1)
            direct = jpeg.JpegLevel(page, shrink, math.ceil(span / shrink), rough)
            self._resources.callback(direct.close)
        return View(self._backend, level, footprint, size, direct, shrink, self._to_srgb)

    def _level(self, scale: float) -> int:
        levels = enumerate(self._backend.levels)
        return max((i for i, each in levels if each.downsample <= scale * LEVEL_SLACK), default=0)

    @cached_property
    def _to_srgb(self) -> ImageCms.ImageCmsTransform | None:
        if not self._colour_profile or not (profile := self._backend.icc_profile()):
            return None
        try:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(
                ImageCms.ImageCmsProfile(io.BytesIO(profile)), srgb, "RGB", "RGB"
            )
        except (ImageCms.PyCMSError, OSError) as error:
            raise SlideError(
                f"the colour profile of {self.path.name} cannot be applied ({error}). "
                "Set `tiling: {colour_profile: ignore}`."
            ) from error

    def pixels_behind(self, side: int) -> float:
        """How many stored pixels a thumbnail of this size has to be made from."""
        level = self._backend.levels[self._level(max(self.width, self.height) / side)]
        left, top, right, bottom = self.scanned
        return (right - left) * (bottom - top) / level.downsample**2

    def thumbnail(self, side: int) -> np.ndarray:
        """RGB of the whole canvas, whose longest side is `side`. What is damaged is white."""
        scale = max(1, max(self.width, self.height) // side)
        cells = max(1, BAND_ROWS // scale)
        return self.on_canvas(*self.shrunk(cells * scale, cells, cells), scale, side)

    def shrunk(
        self,
        footprint: int,
        size: int,
        cells: int,
        on_damage: Callable[[int, int], None] | None = None,
    ) -> tuple[np.ndarray, tuple[int, int]]:
        """The scanned area at `cells` pixels per tile, and that image's corner, which is a tile's.

        It is read in blocks, so that no pyramid is needed. A damaged block is read again tile by
        tile, from the level of tiles of `size` pixels; those that fail there too are white.
        """
        left, top, right, bottom = self.scanned
        left, top = left - left % footprint, top - top % footprint
        most = BAND_ROWS if self._backend.sequential else BLOCK_PIXELS
        needed = math.ceil(max(right - left, bottom - top) / footprint)
        per_block = max(1, min(most // footprint, needed))
        blocks = self.view(per_block * footprint, per_block * cells, rough=True)
        tiles = cache(partial(self.view, footprint, size))
        height, width = (max(1, each * cells // footprint) for each in (bottom - top, right - left))
        image = np.full((height, width, 3), 255, np.uint8)

        def fill(view: View, x: int, y: int, side: int) -> bool:
            pixels = np.empty((view.size, view.size, 3), np.uint8)
            try:
                view.read(x, y, pixels)
            except DamagedRegion:
                return False
            small = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA)
            paste(image, small, (x - left) // footprint * cells, (y - top) // footprint * cells)
            return True

        step = per_block * footprint
        for y0, x0 in product(range(top, bottom, step), range(left, right, step)):
            if not fill(blocks, x0, y0, blocks.size):
                rows = range(y0, min(y0 + step, bottom), footprint)
                for y, x in product(rows, range(x0, min(x0 + step, right), footprint)):
                    if not fill(tiles(), x, y, cells) and on_damage:
                        on_damage(x, y)
        return image, (left, top)

    def on_canvas(
        self, image: np.ndarray, corner: tuple[int, int], scale: float, side: int
    ) -> np.ndarray:
        """An image of `scale` level-0 pixels per pixel, in its place on a white canvas."""
        zoom = side / max(self.width, self.height)
        height, width = (max(1, round(each * zoom)) for each in (self.height, self.width))
        canvas = np.full((height, width, 3), 255, np.uint8)
        size = [max(1, round(each * scale * zoom)) for each in image.shape[1::-1]]
        fitted = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        paste(canvas, fitted, round(corner[0] * zoom), round(corner[1] * zoom))
        return canvas


class View:
    """Reads equal squares from one level. Threads may share one, unless it is `sequential`: then
    one thread reads from top to bottom, because each step back up decodes the image again."""

    def __init__(
        self,
        backend: Backend,
        level: int,
        footprint: int,
        size: int,
        direct: jpeg.JpegLevel | None,
        shrink: int,
        to_srgb: ImageCms.ImageCmsTransform | None,
    ) -> None:
        self.size, self.sequential = size, backend.sequential
        downsample = backend.levels[level].downsample
        self._read_square = backend.reader(level, round(footprint / downsample))
        self._direct, self._to_srgb = direct, to_srgb
        self._direct_scale = downsample * shrink
        self._direct_span = round(footprint / self._direct_scale)

    def read(self, x: int, y: int, out: np.ndarray) -> None:
        """Fill `out` with the square whose level-0 corner is (x, y).

        Raises DamagedRegion if that square is corrupt. Others can still be read.
        """
        self._read_as_stored(x, y, out)
        if self._to_srgb is not None:
            out[:] = self._to_srgb.apply(Image.fromarray(out))

    def _read_as_stored(self, x: int, y: int, out: np.ndarray) -> None:
        if self._direct is not None:
            try:
                return self._read_directly(self._direct, x, y, out)
            except jpeg.BrokenTile as error:
                raise DamagedRegion.near(x, y, "a JPEG tile breaks off") from error
            except jpeg.DamagedTile:
                pass  # the backend judges a doubtful tile
        return self._resize(self._read_square(x, y), out)

    def _read_directly(self, level: jpeg.JpegLevel, x: int, y: int, out: np.ndarray) -> None:
        span = self._direct_span
        pixels = out if span == self.size else np.empty((span, span, 3), np.uint8)
        level.read(round(x / self._direct_scale), round(y / self._direct_scale), pixels)
        self._resize(pixels, out)

    def _resize(self, pixels: np.ndarray, out: np.ndarray) -> None:
        if len(pixels) != self.size:
            method = cv2.INTER_AREA if len(pixels) > self.size else cv2.INTER_CUBIC
            out[:] = cv2.resize(pixels, (self.size, self.size), interpolation=method)
        elif pixels is not out:
            out[:] = pixels
