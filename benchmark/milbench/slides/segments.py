"""Decodes the tiles or strips of a TIFF page, and passes none on that is not whole."""

import math
import os
import re
from functools import lru_cache
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PREDICTOR, TiffPage

from milbench.slides import backend, jpeg, jpeg_colours

JPEG_XR = (COMPRESSION.JPEGXR, COMPRESSION.JPEGXR_NDPI)
# Two entries of its container's directory: where the picture starts, and its length.
JPEG_XR_EXTENT = re.compile(rb"(?s)\xc0\xbc.{6}(.{4})\xc1\xbc.{6}(.{4})")
FAX_END_OF_LINE = bytes(11) + b"\1"  # a byte for each bit


def decode(key: TiffPage, data: bytes, index: int) -> tuple[np.ndarray, tuple[int, ...]]:
    """A segment's rows, and its plane, depth, y and x. Raises ValueError or RuntimeError."""
    if key.compression == COMPRESSION.JPEG:
        jpeg.check_whole(data, key.jpegtables)
    pixels, place, _ = key.decode(data, index, jpegtables=key.jpegtables, jpegheader=key.jpegheader)
    assert pixels is not None
    if _was_padded(key, data, index, pixels):
        raise ValueError("a tile or strip ends early")
    return pixels[0], place[:4]


def _was_padded(key: TiffPage, data: bytes, index: int, pixels: np.ndarray) -> bool:
    """tifffile fills up what decodes short and only logs it. Two kinds of codec do so unasked."""
    if key.compression in JPEG_XR and (extent := JPEG_XR_EXTENT.search(data)):
        return len(data) < sum(int.from_bytes(each, "little") for each in extent.groups())
    if key.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
        return False
    in_order: Any = data
    if key.fillorder == tifffile.FILLORDER.LSB2MSB:
        in_order = imagecodecs.bitorder_decode(data)
    if key.compression == COMPRESSION.CCITTFAX3:
        bits = np.unpackbits(np.frombuffer(in_order, np.uint8))
        return bits.tobytes().count(FAX_END_OF_LINE) < pixels.shape[1]
    if key.compression in (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX4):
        # A decoder that has all its rows ignores what follows them.
        again: Any = key.decode(data + data, index)[0]
        return not np.array_equal(again, pixels)
    # Only what ends as padding would is decompressed a second time.
    ending = pixels[-1, -1, -2:, -1]
    if key.predictor == PREDICTOR.NONE and not key.fillvalue and ending[-1]:
        return False
    differenced = key.predictor == PREDICTOR.HORIZONTAL and not key.fillvalue
    if differenced and ending[0] != ending[-1]:
        return False
    decompress: Any = tifffile.TIFF.DECOMPRESSORS[key.compression]
    depth, rows, width, samples = pixels.shape
    found = decompress(in_order, out=math.prod(key.chunks) * pixels.itemsize)
    row_bytes = math.ceil(width * samples * key.bitspersample / 8)
    return memoryview(found).nbytes < depth * rows * row_bytes


class Segments:
    """A page's tiles or strips. Squares that are read from top to bottom decode none twice."""

    def __init__(self, page: Any, span: int) -> None:
        key = self._key = page.keyframe
        self._file = page.parent.filehandle.fileno()
        self._offsets, self._lengths = page.dataoffsets, page.databytecounts
        self._true_colours = jpeg_colours.mistagged(key)
        self._planes = key.shaped[0]
        self._width = key.tilewidth or key.imagewidth
        self._height = key.tilelength or key.rowsperstrip
        self._raw_rows = key.is_final and not key.is_tiled and sum(self._lengths) >= key.nbytes
        if self._raw_rows:  # often all in one strip
            length, rows = key.imagewidth * key.shaped[-1], key.imagelength * self._planes
            self._height, self._lengths = 1, [length] * rows
            self._offsets = range(self._offsets[0], self._offsets[0] + rows * length, length)
        self._columns = math.ceil(key.imagewidth / self._width)
        self._rows = math.ceil(key.imagelength / self._height)
        held = self._columns * (math.ceil(span / self._height) + 1) * self._planes
        if key.is_tiled:
            held = min(held, jpeg.CACHE_BYTES // math.prod(key.chunks))
        self._segment = lru_cache(held)(self._decode)
        self.forget = self._segment.cache_clear

    def read(self, x: int, y: int, out: np.ndarray) -> None:
        out = out[: max(self._key.imagelength - y, 0), : max(self._key.imagewidth - x, 0)]
        if not out.size:
            return
        rows = range(max(y, 0) // self._height, (y + len(out) - 1) // self._height + 1)
        columns = range(max(x, 0) // self._width, (x + out.shape[1] - 1) // self._width + 1)
        apart = self._planes > 1
        layers = np.full((*out.shape[:2], self._planes), 255, np.uint8) if apart else out
        for plane in range(self._planes):
            target = layers[..., plane : plane + 1] if apart else out
            for row in rows:
                for column in columns:
                    index = (plane * self._rows + row) * self._columns + column
                    if self._lengths[index]:  # else it was not scanned
                        corner = column * self._width - x, row * self._height - y
                        backend.paste(target, self._segment(index), *corner)
        if apart:
            out[:] = self._opaque(layers)

    def _decode(self, index: int) -> np.ndarray:
        key = self._key
        data = os.pread(self._file, self._lengths[index], self._offsets[index])
        if self._raw_rows:
            pixels = np.frombuffer(data, np.uint8).reshape(1, key.imagewidth, -1)
        elif self._true_colours:
            jpeg.check_whole(data, key.jpegtables)
            pixels = jpeg_colours.decode(data, key, self._true_colours)
        else:
            pixels, _ = decode(key, data, index)
        return self._opaque(pixels)

    def _opaque(self, pixels: np.ndarray) -> np.ndarray:
        (kind, *_) = self._key.extrasamples or [EXTRASAMPLE.UNASSALPHA]  # OpenCV does not say
        if pixels.shape[-1] == 4 and kind != EXTRASAMPLE.UNSPECIFIED:
            return backend.on_white(pixels, premultiplied=kind == EXTRASAMPLE.ASSOCALPHA)
        return pixels[..., :3]
