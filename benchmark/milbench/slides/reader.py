"""Opens a slide and reads it at any scale, whatever its pyramid."""

import math
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import openslide
import tifffile

from milbench.errors import SlideError
from milbench.slides import jpeg

# Pyramids go 1, 4.0001, 16.03: a level that is this much too coarse still counts as a match.
LEVEL_SLACK = 1.01
PLAUSIBLE_MPP = (0.05, 20.0)
PLAIN_TIFF_VENDORS = {"aperio", "generic-tiff"}


def resolution(path: Path, stated: float, fallback: float | None) -> float:
    """A slide's own, if it states a plausible one."""
    if PLAUSIBLE_MPP[0] <= stated <= PLAUSIBLE_MPP[1]:
        return stated
    if fallback is not None:
        return fallback
    found = f"an impossible resolution of {stated:g} µm/px" if stated else "no resolution"
    raise SlideError(f"{path.name} states {found}. Give the dataset an `mpp`.")


class Slide:
    """An open slide. Use it in a `with` block."""

    def __init__(self, path: Path) -> None:
        self._resources = ExitStack()
        try:
            self._handle = self._resources.enter_context(openslide.OpenSlide(path))
        except openslide.OpenSlideError as error:
            raise SlideError(
                f"OpenSlide cannot open {path.name} ({error}). "
                "Copy it again, or convert it to a pyramidal TIFF."
            ) from error
        self.path = path
        self.width, self.height = self._handle.dimensions

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def stated_mpp(self) -> float:
        """Microns per level-0 pixel, as the file has it; 0 if it has none."""
        return float(self._handle.properties.get(openslide.PROPERTY_NAME_MPP_X) or 0)

    def view(self, footprint: int, size: int, rough: bool = False) -> "View":
        """A reader of squares of `footprint` level-0 pixels, as `size` × `size` RGB.

        `rough` allows a JPEG level to be decoded at reduced scale.
        """
        scale = footprint / size
        downsamples = self._handle.level_downsamples
        fitting = [i for i, each in enumerate(downsamples) if each <= scale * LEVEL_SLACK]
        level = max(fitting, default=0)
        direct, shrink = None, 1
        if (page := self._jpeg_page(level)) is not None:
            span = round(footprint / downsamples[level])
            # Shrinking in two steps is not quite the same as in one.
            possible = [
                s for s in jpeg.SHRINK_FLAGS if s * size == span or (rough and s * size < span)
            ]
            shrink = max(possible, default=1)
            direct = jpeg.JpegLevel(page, shrink, math.ceil(span / shrink), rough)
            self._resources.callback(direct.close)
        return View(self._handle, level, footprint, size, direct, shrink)

    def _jpeg_page(self, level: int) -> tifffile.TiffPage | None:
        if self._handle.properties[openslide.PROPERTY_NAME_VENDOR] not in PLAIN_TIFF_VENDORS:
            return None
        for page in self._resources.enter_context(tifffile.TiffFile(self.path)).pages:
            assert isinstance(page, tifffile.TiffPage)
            dimensions = (page.imagewidth, page.imagelength)
            if dimensions == self._handle.level_dimensions[level] and jpeg.readable(page):
                return page
        return None


class View:
    """Reads equal squares from one level. Threads may share one."""

    def __init__(
        self,
        handle: openslide.OpenSlide,
        level: int,
        footprint: int,
        size: int,
        direct: jpeg.JpegLevel | None,
        shrink: int,
    ) -> None:
        self.size = size
        self._handle, self._level, self._direct = handle, level, direct
        self._span = round(footprint / handle.level_downsamples[level])
        self._direct_scale = handle.level_downsamples[level] * shrink
        self._direct_span = round(footprint / self._direct_scale)

    def read(self, x: int, y: int, out: np.ndarray) -> None:
        """Fill `out` with the square whose level-0 corner is (x, y)."""
        if self._direct is not None:
            with suppress(jpeg.DamagedTile):  # OpenSlide, which is strict, judges a doubtful tile
                return self._read_directly(self._direct, x, y, out)
        return self._resize(self._read_with_openslide(x, y), out)

    def _read_directly(self, level: jpeg.JpegLevel, x: int, y: int, out: np.ndarray) -> None:
        span = self._direct_span
        pixels = out if span == self.size else np.empty((span, span, 3), np.uint8)
        level.read(round(x / self._direct_scale), round(y / self._direct_scale), pixels)
        self._resize(pixels, out)

    def _read_with_openslide(self, x: int, y: int) -> np.ndarray:
        try:
            region = self._handle.read_region((x, y), self._level, (self._span, self._span))
        except openslide.OpenSlideError as error:
            raise SlideError(
                f"the slide is damaged near ({x}, {y}): {error}. Copy or scan it again."
            ) from error
        rgba = np.asarray(region)
        rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
        alpha = cv2.extractChannel(rgba, 3)
        if alpha.min() == 255:
            return rgb
        # What was never scanned is transparent, and would otherwise come out black.
        return 255 - cv2.multiply(255 - rgb, cv2.merge([alpha] * 3), scale=1 / 255)

    def _resize(self, pixels: np.ndarray, out: np.ndarray) -> None:
        if len(pixels) != self.size:
            method = cv2.INTER_AREA if len(pixels) > self.size else cv2.INTER_CUBIC
            out[:] = cv2.resize(pixels, (self.size, self.size), interpolation=method)
        elif pixels is not out:
            out[:] = pixels
