"""Reads JPEG-tiled TIFF and SVS levels directly, decoding each stored tile once."""

import math
import os
import re
from functools import lru_cache

import cv2
import numpy as np
import tifffile

from milbench.slides import jpeg_colours

SHRINK_FLAGS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,  # the scale bit alone; colour comes from IMREAD_COLOR_RGB
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
CACHE_BYTES = 192 * 2**20
START_OF_IMAGE, START_OF_SCAN, END_OF_IMAGE = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
ZEROED_RANGE, GAP = bytes(64), bytes(256)
FIRST_AC_CODE = re.compile(b"\xff\xc4..\x10.{16}(.)", re.DOTALL)


class DamagedTile(Exception):
    """A stored tile does not look whole."""


class BrokenTile(DamagedTile):
    """It is certainly not."""


def readable(page: tifffile.TiffPage) -> bool:
    """Whether a page is a plain, complete grid of 8-bit colour JPEG tiles."""
    return (
        page.is_tiled
        and page.compression == tifffile.COMPRESSION.JPEG
        and page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
        and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        and (page.samplesperpixel, page.bitspersample, page.imagedepth) == (3, 8, 1)
        and page.tilewidth % 8 == page.tilelength % 8 == 0
        and all(page.databytecounts)
    )


def is_broken(data: bytes, tables: bytes | None) -> bool:
    """Whether a stream ends too soon or has a gap, which libjpeg often decodes without a word."""
    header, _, scan = data.partition(START_OF_SCAN)
    # Zero bits are the first code of a table. If that ends a block, they are a blank tile.
    first_code = FIRST_AC_CODE.search(header + (tables or b""))
    has_gap = first_code is not None and first_code[1] != b"\0" and GAP in scan.rstrip(b"\0")
    return has_gap or scan.count(END_OF_IMAGE) != 1


def check_whole(data: bytes, tables: bytes | None) -> None:
    if is_broken(data, tables):
        raise ValueError("a JPEG tile breaks off")


class JpegLevel:
    """One level, shrunk by 1, 2, 4 or 8. Positions and sizes are in its shrunk pixels.

    Shrinking is by area, as if the whole level were resized. With `rough`, libjpeg-turbo
    decodes straight to the smaller size, which is faster and about half a grey level off.
    Regions of up to `region_height` rows that are read from top to bottom decode nothing twice.
    Threads may share one.
    """

    def __init__(
        self, page: tifffile.TiffPage, shrink: int, region_height: int, rough: bool = False
    ) -> None:
        self.width = math.ceil(page.imagewidth / shrink)
        self.height = math.ceil(page.imagelength / shrink)
        self._file = page.parent.filehandle.fileno()
        self._offsets, self._lengths = page.dataoffsets, page.databytecounts
        self._columns = math.ceil(page.imagewidth / page.tilewidth)
        self._tile_width, self._tile_height = page.tilewidth // shrink, page.tilelength // shrink
        self._flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
        self._shrink_left = 1 if rough else shrink
        self._flags |= SHRINK_FLAGS[shrink // self._shrink_left]
        # The decoder cannot see the TIFF's tag. An Adobe marker tells it the colour space.
        space = jpeg_colours.mistagged(page) or jpeg_colours.TAGS[page.photometric]
        transform = b"\1" if space == "YCbCr" else b"\0"
        tables = _without_markers(page.jpegtables)[:-2] if page.jpegtables else b""
        self._header = START_OF_IMAGE + ADOBE_MARKER + transform + tables

        band = self._columns * (math.ceil(region_height / self._tile_height) + 1) + 8
        affordable = CACHE_BYTES // (self._tile_width * self._tile_height * 3)
        self._stored_tile = lru_cache(min(band, affordable))(self._decode)

    def read(self, x: int, y: int, out: np.ndarray) -> None:
        """Fill `out` with the region whose corner is (x, y); white beyond the level's edge."""
        right, bottom = min(x + out.shape[1], self.width), min(y + out.shape[0], self.height)
        if (bottom - y, right - x) != out.shape[:2]:
            out[:] = 255
        tile_width, tile_height = self._tile_width, self._tile_height
        for top in range(y - y % tile_height, bottom, tile_height):
            y0, y1 = max(top, y), min(top + tile_height, bottom)
            row_start = top // tile_height * self._columns
            for left in range(x - x % tile_width, right, tile_width):
                x0, x1 = max(left, x), min(left + tile_width, right)
                tile = self._stored_tile(row_start + left // tile_width)
                out[y0 - y : y1 - y, x0 - x : x1 - x] = tile[
                    y0 - top : y1 - top, x0 - left : x1 - left
                ]

    def close(self) -> None:
        self._stored_tile.cache_clear()

    def _decode(self, index: int) -> np.ndarray:
        data = os.pread(self._file, self._lengths[index], self._offsets[index])
        if not data.startswith(START_OF_IMAGE) or ZEROED_RANGE in data:
            raise BrokenTile if is_broken(data, self._header) else DamagedTile
        stream = np.frombuffer(self._header + _without_markers(data), np.uint8)
        tile = cv2.imdecode(stream, self._flags)
        shape = (self._tile_height * self._shrink_left, self._tile_width * self._shrink_left, 3)
        if tile is None or tile.shape != shape:
            raise DamagedTile
        # OpenCV hides libjpeg's warnings. A stream that broke off ends in pure mid-grey.
        if tile[-1, -1].tobytes() == b"\x80\x80\x80":
            raise DamagedTile
        if self._shrink_left == 1:
            return tile
        return cv2.resize(tile, (self._tile_width, self._tile_height), interpolation=cv2.INTER_AREA)


def _without_markers(stream: bytes) -> bytes:
    """A JPEG stream after its start marker and its application segments."""
    at = len(START_OF_IMAGE)
    while b"\xff\xe0" <= stream[at : at + 2] <= b"\xff\xef":
        at += 2 + int.from_bytes(stream[at + 2 : at + 4])
    return stream[at:]
