"""The scale of each level of a TIFF pyramid. Sizes alone mislead where levels are padded."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cv2
import numpy as np
from tifffile import TiffPage

from milbench.slides.segments import Segments

STEPS = (2, 4, 8, 3, 16, 32)
"""From one level to the next, the commonest first."""
ROUNDING = 2  # pixels, since each level may be rounded from the one before
MOST_PADDING = 1024
MOST_COMPARED = 2**23
LEAST_COMPARED = 8
ALIKE, AS_ALIKE = 0.8, 0.02  # a correlation, and a difference of two


def by_size(base: TiffPage, page: TiffPage) -> float:
    """The downsample as OpenSlide has it."""
    return (base.imagewidth / page.imagewidth + base.imagelength / page.imagelength) / 2


def downsamples(pages: Sequence[Any]) -> list[float | None]:
    """Of each page, the finest first. None for one whose scale cannot be told."""
    base = pages[0].keyframe
    found: list[float | None] = [1.0]
    finer, scale, step = pages[0], 1.0, 0.0
    for page in pages[1:]:
        possible = _possible(base, page.keyframe, scale, step)
        small = finer.keyframe.imagewidth * finer.keyframe.imagelength <= MOST_COMPARED
        apparent = [by_size(base, page.keyframe)]
        if small and possible not in ([], apparent):
            otherwise = apparent if possible[:1] == apparent else []
            possible = _confirmed(possible, _grey(finer), scale, _grey(page)) or otherwise
        found.append(possible[0] if possible else None)
        if possible:
            finer, scale, step = page, possible[0], possible[0] / scale
    return found


def _possible(base: TiffPage, page: TiffPage, finer: float, last_step: float) -> list[float]:
    """The downsamples that would give this size, the likeliest first."""
    whole = np.array([base.imagewidth, base.imagelength])
    size = np.array([page.imagewidth, page.imagelength])
    tile = np.array([page.tilewidth, page.tilelength])
    apparent = by_size(base, page)
    in_proportion = (whole / (size + ROUNDING)).max() <= (whole / (size - ROUNDING).clip(0.1)).min()
    in_whole_tiles = page.is_tiled and not (size % tile).any()

    def fills(downsample: float) -> bool:
        return bool((np.abs(size - whole / downsample) <= ROUNDING).all())

    def fits(downsample: float) -> bool:
        padding = size - whole / downsample
        most = tile if in_whole_tiles else MOST_PADDING
        return downsample > finer and bool(((padding >= -ROUNDING) & (padding < most)).all())

    scales = [*_stated(base, page), *(finer * step for step in (last_step, *STEPS) if step)]
    if in_proportion and not in_whole_tiles:
        # Its size is that of the picture, unless the file or the usual steps say otherwise.
        if any(map(fills, scales)) or not any(map(fits, scales)):
            return [apparent]
        return [apparent, *dict.fromkeys(filter(fits, scales))]
    if last_step and fills(finer * last_step):
        return [apparent]
    fitting = [apparent if fills(each) else each for each in scales if fits(each)]
    return list(dict.fromkeys(fitting + [apparent] * bool(in_proportion)))


def _stated(base: TiffPage, page: TiffPage) -> list[float]:
    if not all(page.resolution):
        return []
    across, down = np.divide(base.resolution, page.resolution).tolist()
    return [across] if across > 1 and math.isclose(across, down, rel_tol=1e-3) else []


def _grey(page: Any) -> np.ndarray | None:
    key = page.keyframe
    pixels = np.full((key.imagelength, key.imagewidth, 3), 255, np.uint8)
    with suppress(ValueError, RuntimeError):  # damage is counted when tiles are read
        Segments(page, 1).read(0, 0, pixels)
        return cv2.extractChannel(pixels, 1)
    return None


def _confirmed(
    possible: list[float], finer: np.ndarray | None, scale: float, coarser: np.ndarray | None
) -> list[float]:
    """Those at which the level best shows what the finer one does."""
    if finer is None or coarser is None or finer.std() < 1:
        return possible
    likeness = {}
    for downsample in possible:
        zoom = scale / downsample
        if min(finer.shape) * zoom >= LEAST_COMPARED:
            expected = cv2.resize(finer, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
            height, width = np.minimum(expected.shape, coarser.shape)
            pair = [cv2.blur(each[:height, :width], (3, 3)).ravel() for each in (expected, coarser)]
            if min(each.std() for each in pair):
                likeness[downsample] = np.corrcoef(pair)[0, 1]
    enough = max(ALIKE, max(likeness.values(), default=0) - AS_ALIKE)
    return [downsample for downsample, each in likeness.items() if each >= enough]
