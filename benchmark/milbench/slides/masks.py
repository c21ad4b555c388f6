"""Reads mask images. Black is outside; a class is a number or a colour."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPage

from milbench.errors import SlideError, describe
from milbench.slides import images, segments, tiff
from milbench.slides.mask_classes import NUMBERS, codes_of, distinct, name_of, settle

SUFFIXES = (".png", ".tif", ".tiff")
MAX_SIDE = 8192  # a larger mask is thinned to this as it is read
ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Mask:
    codes: np.ndarray
    size: tuple[int, int]
    """The file's width and height."""

    def classes(self) -> dict[int, str]:
        return {code: name_of(code) for code in distinct(self.codes).tolist() if code}


def check(path: Path) -> None:
    """Without decoding its pixels."""
    if tiff.is_tiff(path):
        with tiff.open_whole(path) as file:
            _page(path, file)
    else:
        images.load(path)


def read_mask(path: Path) -> Mask:
    pixels, size = _read_tiff(path) if tiff.is_tiff(path) else _read_picture(path)
    codes = np.empty(pixels.shape[:2], np.int32)
    for top in range(0, len(codes), ROWS_AT_ONCE):
        codes[top : top + ROWS_AT_ONCE] = codes_of(pixels[top : top + ROWS_AT_ONCE])
    if pixels.shape[2] >= 3:
        settle(codes)
    return Mask(codes, size)


def _read_picture(path: Path) -> tuple[np.ndarray, tuple[int, int]]:
    image = images.load(path)
    step, rows = _step(image.width, image.height), images.Rows(path, image)
    bands = [
        rows.take(top, min(top + ROWS_AT_ONCE * step, image.height))[::step, ::step].copy()
        for top in range(0, image.height, ROWS_AT_ONCE * step)
    ]
    return np.concatenate(bands), (image.width, image.height)


def _read_tiff(path: Path) -> tuple[np.ndarray, tuple[int, int]]:
    """Not through libvips, which takes a tile that it cannot decode for a black one."""
    with tiff.open_whole(path) as file:
        page = _page(path, file)
        size = width, height = page.imagewidth, page.imagelength
        step = _step(*size)
        shape = math.ceil(height / step), math.ceil(width / step), page.samplesperpixel
        pixels = np.zeros(shape, np.uint8 if page.bitspersample <= 8 else np.uint16)
        for part, plane, y, x in _segments(path, page):
            kept = part[-y % step : height - y : step, -x % step : width - x : step]
            window = pixels[math.ceil(y / step) :, math.ceil(x / step) :, plane:]
            window = window[tuple(map(slice, kept.shape))]
            with np.errstate(invalid="ignore"):
                window[:] = kept
            if not np.array_equal(window, kept):
                raise SlideError(f"{path.name} must hold whole numbers from 0 to {NUMBERS - 1:,}.")
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            pixels = (page.colormap.T >> 8).astype(np.uint8)[pixels[..., 0]]
    return pixels, size


def _page(path: Path, file: TiffFile) -> TiffPage:
    series = file.series[tiff.largest_series(file)]
    if len(series) > 1 or series.keyframe.samplesperpixel > 4:
        raise SlideError(f"{path.name} has several layers. Save one, with a number for each class.")
    tiff.check_decodable(path, series.keyframe)
    return series.keyframe


def _segments(path: Path, page: TiffPage) -> Iterator[tuple[np.ndarray, int, int, int]]:
    try:
        file = page.parent.filehandle
        stored: Any = file.read_segments(page.dataoffsets, page.databytecounts, buffersize=2**24)
        for data, index in stored:
            if data is not None:
                part, (plane, _, y, x) = segments.decode(page, data, index)
                yield part, plane, y, x
    except (ValueError, RuntimeError) as error:  # imagecodecs raises the latter
        raise SlideError(f"{path.name} is damaged ({describe(error)}). Copy it again.") from error


def _step(width: int, height: int) -> int:
    return math.ceil(max(width, height) / MAX_SIDE)
