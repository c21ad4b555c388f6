"""Regions that someone marked on a slide, and how much of each tile they cover."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import cv2
import numpy as np

from milbench.errors import SlideError, some
from milbench.slides import annotations, masks
from milbench.slides.annotations import Shape
from milbench.slides.mask_classes import CODES
from milbench.storage import content_key

if TYPE_CHECKING:
    from milbench.slides.tiling import Tiles

VERSION = 1  # raise it, past 2, when every file would give other regions
SUFFIXES = (*annotations.SUFFIXES, *masks.SUFFIXES)
CELLS_PER_TILE, MAX_CELLS = 128, 2**25
ASPECT_SLACK = 0.01
SUBPIXEL_BITS = 4
Pair = tuple[int, int]
Stretch = tuple[float, float]


@dataclass(frozen=True)
class Raster:
    """Square cells of `cell` level-0 pixels, whose first has its corner at `corner`, (x, y)."""

    corner: tuple[int, int]
    cell: float
    shape: tuple[int, int]


@dataclass(frozen=True)
class Outline:
    """One slide's file of drawn regions, or its mask image."""

    path: Path
    names: tuple[str, ...] | None = None
    """The classes that count, in any case; by default all."""
    origin: Literal["canvas", "scan"] | None = None
    """Where coordinates count from; by default, as in the program whose format it is."""
    expected: str | None = None
    """If none is named, the one class that other slides' masks were seen to have."""

    @cached_property
    def identity(self) -> str:
        names = None if self.names is None else sorted({name.casefold() for name in self.names})
        with self._reading():
            return content_key(self._version(), self.path, names, self.origin)

    def _version(self) -> int:
        """The first that gave this file's regions as they are now."""
        if self.is_mask:
            return VERSION
        shapes = self._areas(annotations.read_shapes(self.path)[0])
        overlooked = shapes is None or any(shape.needs_version_2 for shape in shapes)
        return max(VERSION, 2) if overlooked else VERSION

    def check(self) -> None:
        """Raises SlideError if the file cannot be read. A mask's pixels are not decoded."""
        with self._reading():
            if self.is_mask:
                masks.check(self.path)
            else:
                annotations.read_shapes(self.path)

    def classes(self) -> set[str]:
        with self._reading():
            if self.is_mask:
                return set(masks.read_mask(self.path).classes().values())
            shapes, _ = annotations.read_shapes(self.path)
            return {name for shape in shapes if shape.has_area for name in shape.names}

    def shares(self, tiles: "Tiles") -> np.ndarray:
        """Each tile's share that is inside the regions."""
        if not len(tiles.coords):
            return np.zeros(0)
        corner = tiles.coords.min(0)
        size = tiles.coords.max(0) + tiles.footprint - corner
        affordable = int(tiles.footprint * math.sqrt(MAX_CELLS / size.prod(dtype=float)))
        cells = min(max(affordable, 1), CELLS_PER_TILE)
        cell = tiles.footprint / cells
        x, y = np.rint((tiles.coords - corner) / cell).astype(int).T
        raster = Raster(tuple(corner.tolist()), cell, (y.max() + cells, x.max() + cells))
        sums = cv2.integral(self.draw(raster, tiles.extent, tiles.offset, tiles.stretch))
        inside = sums[y + cells, x + cells] - sums[y + cells, x] - sums[y, x + cells] + sums[y, x]
        return inside / cells**2

    def draw(
        self, raster: Raster, extent: Pair | None, offset: Pair, stretch: Stretch = (1, 1)
    ) -> np.ndarray:
        """1 in the cells whose centre is inside the regions, and 0 elsewhere."""
        with self._reading():
            draw = self._draw_mask if self.is_mask else self._draw_shapes
            return draw(raster, extent, offset, stretch)

    def _draw_shapes(
        self, raster: Raster, extent: Pair | None, offset: Pair, stretch: Stretch
    ) -> np.ndarray:
        drawn, usual = annotations.read_shapes(self.path)
        if (shapes := self._areas(drawn)) is None:
            raise SlideError(
                f"{self.path.name} marks its regions only with points or open lines, which have "
                "no area. Draw closed regions, or remove the file."
            )
        shift = np.array(offset if (self.origin or usual) == "scan" else (0, 0))
        image = np.zeros(raster.shape, np.uint8)
        for shape in shapes:
            rings = [ring * stretch + shift for ring in (shape.ring, *shape.holes)]
            if extent:
                self._check_inside(rings[0], extent)
            _fill(image, *((ring - raster.corner) / raster.cell for ring in rings))
        return image

    def _areas(self, drawn: list[Shape]) -> list[Shape] | None:
        """Those that count. None if what was drawn has no area, which is not to say no tumour."""
        counted = [shape for shape in drawn if any(map(self._counts, shape.names))]
        judged = counted or drawn
        if judged and not any(shape.has_area for shape in judged):
            return None
        return [shape for shape in counted if shape.has_area]

    def _check_inside(self, ring: np.ndarray, extent: tuple[int, int]) -> None:
        """A hand may stray over the edge, but not with most of a region."""
        box = np.array([ring.min(0), ring.max(0)])
        if np.diff(box.clip(0, extent), axis=0).prod() < np.diff(box, axis=0).prod() / 2:
            (left, top), (right, bottom) = box.round().astype(int)
            raise SlideError(
                f"{self.path.name} has a region from ({left}, {top}) to ({right}, {bottom}), "
                f"outside the slide's {extent[0]} × {extent[1]} pixels. Check that it was drawn "
                "on this slide, in level-0 pixels, and check its `origin`."
            )

    def _draw_mask(
        self, raster: Raster, extent: Pair | None, offset: Pair, stretch: Stretch
    ) -> np.ndarray:
        if extent is None:
            raise SlideError(
                f"the mask {self.path.name} cannot be placed, because the features do not give "
                "the slide's size. Use GeoJSON or XML regions, or embed the slides here."
            )
        if self.origin == "scan" and any(offset):
            raise SlideError(
                f"the mask {self.path.name} cannot count from the scanned area. "
                "Export a mask of the whole canvas, or GeoJSON."
            )
        mask = masks.read_mask(self.path)
        (width, height), tallness = mask.size, extent[1] / extent[0]
        if all(
            abs(each * width - height) > ASPECT_SLACK * height + 1 + each
            for each in (tallness, tallness * stretch[0] / stretch[1])
        ):
            raise SlideError(
                f"the mask {self.path.name} has {width} × {height} pixels, which is not the shape "
                f"of the slide's {extent[0]} × {extent[1]}. Export a mask of the whole slide."
            )
        classes = mask.classes()
        if self.expected and (found := {self.expected, *classes.values()}) != {self.expected}:
            raise SlideError(f"{self.path.name}: {several_classes(found)}")
        chosen = np.zeros(CODES, np.uint8)
        chosen[[code for code, name in classes.items() if self._counts(name)]] = 1
        picks = []
        for cells, start, length, pixels in zip(
            raster.shape, raster.corner[::-1], extent[::-1], mask.codes.shape, strict=True
        ):
            centres = start + (np.arange(cells) + 0.5) * raster.cell
            picks.append((centres * pixels / length).astype(int).clip(0, pixels - 1))
        return chosen[mask.codes][picks[0]][:, picks[1]]

    def _counts(self, name: str) -> bool:
        return self.names is None or name.casefold() in map(str.casefold, self.names)

    @property
    def is_mask(self) -> bool:
        return self.path.suffix.lower() in masks.SUFFIXES

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SlideError(f"{self.path.name} cannot be read: {error.strerror}.") from error


def several_classes(names: set[str]) -> str:
    return f"the regions are of {some(sorted(names))}. Say which are tumour with `names`."


def _fill(image: np.ndarray, ring: np.ndarray, *holes: np.ndarray) -> None:
    """Drawn apart, so that one region's hole does not erase another region."""
    left, top = low = np.floor(ring.min(0)).clip(0, image.shape[::-1]).astype(int)
    right, bottom = np.ceil(ring.max(0)).clip(0, image.shape[::-1]).astype(int)
    window = image[top:bottom, left:right]
    if window.size:
        layer = np.zeros(window.shape, np.uint8)
        for value, points in ((1, ring), *((0, hole) for hole in holes)):
            fixed = np.rint((points - low - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)
            cv2.fillPoly(layer, [fixed], value, shift=SUBPIXEL_BITS)
        window |= layer
