"""Where a slide's tiles lie."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Annotated, Literal

import cv2
import numpy as np

from milbench.errors import Refusal, SlideError, some
from milbench.options import Option
from milbench.slides.artefacts import artefact_mask
from milbench.slides.fat import fat_mask
from milbench.slides.glass import balance
from milbench.slides.overview import Overview, read_overview
from milbench.slides.reader import Slide
from milbench.slides.regions import Outline, Raster
from milbench.slides.tissue import entropy, green_mask, split_fragments, tissue_mask
from milbench.storage import content_key, keyed

# Raise it when the same slide and settings would give other tiles. Slides are then tiled again,
# and only those whose tiles differ are embedded again.
VERSION = 2
MAX_POSITIONS = 4_000_000
TRIES_PER_RANDOM_TILE = 50


@dataclass(frozen=True, kw_only=True)
class Tiling:
    mpp: Annotated[float, Option("microns per pixel of a tile", ge=0.05, le=100)] = 0.5
    size: Annotated[int, Option("a tile's side in pixels", ge=32, le=4096)] = 256
    random: Annotated[
        int | None, Option("this many tiles at random positions, not a grid", ge=1, le=1_000_000)
    ] = None
    min_tissue: Annotated[
        float, Option("the share of a tile that must be tissue; 0 keeps every tile", ge=0, le=1)
    ] = 0.5
    tissue: Annotated[
        Literal["colour", "green"], Option("by colourfulness, or by darkness of green at 1/8 scale")
    ] = "colour"
    green_threshold: Annotated[int | None, Option("by default Otsu's", ge=1, le=255)] = None
    min_entropy: Annotated[
        float, Option("bits of grey-level entropy that a tile needs, against blur", ge=0, le=8)
    ] = 0.0
    tolerance: Annotated[
        float, Option("how far mpp may be missed to avoid resampling; 0 is exact", ge=0, le=0.25)
    ] = 0.05
    coarser_slides: Annotated[
        Literal["fail", "upsample"], Option("what becomes of slides scanned coarser than mpp")
    ] = "fail"
    artefacts: Annotated[
        Literal["drop", "keep"],
        Option("whether pen ink and coverslip edges count as tissue, under `tissue: colour`"),
    ] = "drop"
    fat: Annotated[
        Literal["keep", "drop"],
        Option("whether fat counts as tissue, under `tissue: colour`", before="drop"),
    ] = "keep"
    crop: Annotated[
        float, Option("the share of each side that is tiled, about the centre", gt=0, le=1)
    ] = 1.0
    colour_profile: Annotated[
        Literal["ignore", "apply"], Option("whether a slide's ICC profile converts tiles to sRGB")
    ] = "ignore"
    max_damaged: Annotated[
        float, Option("the share of a slide's tiles that may be corrupt and left out", ge=0, le=1)
    ] = 0.05

    def __post_init__(self) -> None:
        if self.green_threshold and self.tissue != "green":
            raise Refusal("green_threshold needs `tissue: green`.")

    @property
    def cells(self) -> int:
        """The overview's pixels along a tile's side, so that tile edges fall on its pixel edges."""
        return self.size // 8 if self.tissue == "green" or self.min_entropy else 16

    def footprint(self, slide_mpp: float) -> int:
        """A tile's side in level-0 pixels."""
        scale = self.mpp / slide_mpp
        native = 2.0 ** round(math.log2(scale))
        if abs(native / scale - 1) <= self.tolerance:
            scale = native
        footprint = round(self.size * scale)
        if footprint < self.size and self.coarser_slides == "fail":
            raise SlideError(
                f"it was scanned at {slide_mpp:g} µm/px, coarser than the {self.mpp:g} asked for. "
                "Raise tiling.mpp, or set `tiling: {coarser_slides: upsample}`. If that resolution "
                "is wrong, give the true one in the label table, with `columns: {mpp: ...}`."
            )
        return footprint

    def check_damage(self, damaged: Sequence[tuple[int, int]], total: int) -> None:
        """Fails a slide of `total` tiles, the damaged ones included, that has too many of those."""
        if len(damaged) > self.max_damaged * total:
            raise SlideError(
                f"the slide is damaged near {some(damaged, 3)}, in over {self.max_damaged:.0%} of "
                "its tiles. Copy or scan it again, or raise tiling.max_damaged."
            )


@dataclass(frozen=True)
class Recipe:
    """All but the slide that its tiles depend on."""

    tiling: Tiling
    fallback_mpp: float | None
    seed: int
    outline: Outline | None = None
    """Only what is inside is tiled."""

    def key(self, digest: str, slide_mpp: float, version: int | None = None) -> str:
        seed = None if self.tiling.random is None else self.seed
        # The first release had no fat, so its tiles are looked for under that setting.
        tiling = replace(self.tiling, fat="drop") if version == 1 else self.tiling
        # What only decides whether a slide fails is left out: to save one must not redo them all.
        settings = keyed(tiling, max_damaged=None, coarser_slides=None)
        return content_key(version or VERSION, digest, settings, slide_mpp, seed, self.outline)


@dataclass(frozen=True)
class Tiles:
    """Tile corners (x, y) in level-0 pixels, from top to bottom, and their geometry."""

    coords: np.ndarray
    footprint: int
    size: int
    mpp: float | None
    """Of the tile. None for another tool's tiles, if it does not say."""
    extent: tuple[int, int] | None = None
    """The slide's width and height."""
    offset: tuple[int, int] = (0, 0)
    """Where the scanned area begins, which is the origin in some viewers."""
    damaged: Sequence[tuple[int, int]] = ()
    """Corners of tiles that could not be read, and are not in `coords`."""
    colour_profile: bool = False
    """Whether the tiles are read through the slide's ICC profile."""
    corrections: str = ""
    """Names the faults of the file that the reader mends, if any. They change the pixels."""
    stretch: tuple[float, float] = (1.0, 1.0)
    """Level-0 pixels per pixel of the file, across and down, where those were not square."""

    @property
    def identity(self) -> list[object]:
        """All that decides their pixels, but for the slide, and not how they were found."""
        corners = hashlib.sha256(np.ascontiguousarray(self.coords, "<i8")).hexdigest()
        geometry = self.footprint, self.size, self.mpp, self.extent, self.offset
        return [corners, *geometry, self.damaged, self.colour_profile, self.corrections]


@dataclass(frozen=True)
class Survey:
    """A slide's tiles, and the overview in which they were found."""

    tiles: Tiles
    overview: Overview
    tissue: np.ndarray
    artefacts: np.ndarray


def survey(
    slide: Slide,
    slide_mpp: float,
    tiling: Tiling,
    seed: Sequence[int] = (0,),
    outline: Outline | None = None,
) -> Survey:
    """The tiles that lie wholly inside the slide and hold enough tissue. There may be none."""
    footprint, cells = tiling.footprint(slide_mpp), tiling.cells
    left, top, right, bottom = slide.scanned
    positions = math.ceil((right - left) / footprint) * math.ceil((bottom - top) / footprint)
    if positions > MAX_POSITIONS:
        raise SlideError(
            f"it has room for more than {MAX_POSITIONS:,} tiles. Check its resolution "
            f"({slide_mpp:g} µm/px), or raise tiling.mpp or tiling.size."
        )
    give_up = partial(tiling.check_damage, total=positions)
    overview = read_overview(slide, footprint, tiling.size, cells, give_up)
    raster, corner = overview.raster, overview.raster.corner
    tissue, artefacts = find_tissue(overview.image, raster.cell * slide_mpp, tiling)

    extent = (slide.width, slide.height)
    wanted = _within_crop(slide, raster, tiling)
    if outline is not None:
        inside = outline.draw(raster, extent, slide.offset, slide.stretch)
        wanted &= _sums(inside, cells) >= cells**2 / 2
    damaged, sound = [], wanted.copy()
    for x, y in overview.damaged:
        row, column = (y - corner[1]) // footprint * cells, (x - corner[0]) // footprint * cells
        sound[tuple(slice(max(at - cells + 1, 0), at + cells) for at in (row, column))] = False
        if wanted[row : row + 1, column : column + 1].any():
            damaged.append((x, y))
    enough = sound & (_sums(tissue, cells) >= tiling.min_tissue * cells**2)
    if tiling.random is None and enough.any():
        rows, columns = split_fragments(enough, cells).T * cells
        enough[rows, columns] = sound[rows, columns]
    tiling.check_damage(damaged, len(damaged) + int(enough[::cells, ::cells].sum()))

    corners = _corners(overview.image, enough, tiling, np.random.default_rng(seed))
    coords = corners[:, ::-1] * footprint // cells + corner
    tiles = Tiles(
        coords,
        footprint,
        tiling.size,
        slide_mpp * footprint / tiling.size,
        extent,
        slide.offset,
        damaged,
        tiling.colour_profile == "apply",
        slide.corrections(footprint, tiling.size),
        slide.stretch,
    )
    return Survey(tiles, overview, tissue, artefacts)


def find_tissue(image: np.ndarray, mpp: float, tiling: Tiling) -> tuple[np.ndarray, np.ndarray]:
    """The masks of tissue and of artefacts, in an overview of `mpp` microns per pixel."""
    if tiling.tissue == "green":
        tissue = green_mask(image, tiling.green_threshold)
        return tissue, np.zeros_like(tissue)
    balanced = balance(image)
    stained = tissue = tissue_mask(balanced)
    artefacts = np.zeros_like(stained)
    if tiling.artefacts == "drop":
        artefacts = artefact_mask(balanced, stained, mpp)
    if tiling.fat == "keep":
        tissue = stained | fat_mask(balanced, stained, artefacts, mpp)
    return tissue - artefacts, artefacts


def _sums(mask: np.ndarray, cells: int) -> np.ndarray:
    """The sum under a tile at every corner at which a whole tile fits."""
    sums = cv2.boxFilter(mask, cv2.CV_32S, (cells, cells), anchor=(0, 0), normalize=False)
    return sums[: 1 - cells, : 1 - cells]


def _within_crop(slide: Slide, raster: Raster, tiling: Tiling) -> np.ndarray:
    """For the same corners as `_sums`."""
    fits = []
    for axis in (1, 0):
        low, high = slide.scanned[axis::2]
        margin = (high - low) * (1 - tiling.crop) / 2
        steps = np.arange(raster.shape[1 - axis] - tiling.cells + 1)
        starts = raster.corner[axis] + steps * raster.cell
        ends = starts + tiling.cells * raster.cell
        inside = (starts >= low + margin - 0.5) & (ends <= high - margin + 0.5)
        fits.append(inside | (tiling.crop == 1))
    return np.outer(fits[0], fits[1])


def _corners(
    image: np.ndarray, enough: np.ndarray, tiling: Tiling, rng: np.random.Generator
) -> np.ndarray:
    """(row, column) in the overview, in order. Random ones are distinct, so there may be fewer."""
    cells = tiling.cells
    if not enough.size:
        return np.empty((0, 2), np.int64)
    if tiling.random is None:
        corners = np.argwhere(enough[::cells, ::cells]) * cells
    else:
        allowed = np.flatnonzero(enough)
        tries = tiling.random * (TRIES_PER_RANDOM_TILE if tiling.min_entropy else 1)
        drawn = rng.choice(allowed, min(tries, len(allowed)), replace=False)
        corners = np.stack(np.unravel_index(drawn, enough.shape), axis=1)
    if tiling.min_entropy:
        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        sharp = (
            (y, x)
            for y, x in corners
            if entropy(grey[y : y + cells, x : x + cells]) >= tiling.min_entropy
        )
        corners = np.array(list(islice(sharp, tiling.random)), np.int64).reshape(-1, 2)
    return np.unique(corners, axis=0)
