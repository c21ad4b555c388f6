"""Whether a TIFF's JPEG tiles are RGB or YCbCr. Converters copy tiles and write the wrong tag."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffPage

Space = Literal["RGB", "YCbCr"]
TAGS: dict[int, Space] = {PHOTOMETRIC.RGB: "RGB", PHOTOMETRIC.YCBCR: "YCbCr"}
JFIF, ADOBE, START_OF_SCAN, FRAMES = 0xE0, 0xEE, 0xDA, (0xC0, 0xC1, 0xC2)
APERIO_COMPONENTS = bytes((0, 1, 2))
TILES_SAMPLED = 8
BRIGHT, NEUTRAL, NEARLY = 160, 128, 20


def mistagged(page: TiffPage) -> Space | None:
    """The tiles' true colour space, if the page's tag names the other."""
    tagged = TAGS.get(page.photometric)
    interleaved = page.samplesperpixel == 3 and page.planarconfig == PLANARCONFIG.CONTIG
    if page.compression != COMPRESSION.JPEG or not (tagged and interleaved):
        return None
    stream = next(_streams(page, 1), b"")
    found = _declared([*_markers(page.jpegtables or b""), *_markers(stream)])
    if found is None and tagged == "RGB" and _looks_like_ycbcr(page):
        found = "YCbCr"
    return None if found == tagged else found


def decode(data: bytes, page: TiffPage, space: Space) -> np.ndarray:
    return imagecodecs.jpeg8_decode(
        data, tables=page.jpegtables, colorspace=space, outcolorspace="RGB"
    )


def _declared(markers: list[tuple[int, bytes]]) -> Space | None:
    frame = next((body for kind, body in markers if kind in FRAMES), b"")
    components, sampling = frame[6::3], frame[7::3]
    if len(set(sampling)) > 1:  # only chroma is ever subsampled
        return "YCbCr"
    for kind, body in markers:
        if kind == ADOBE and body.startswith(b"Adobe"):
            return "YCbCr" if any(body[11:12]) else "RGB"
    if components == b"RGB":
        return "RGB"
    is_jfif = any(kind == JFIF and body.startswith(b"JFIF") for kind, body in markers)
    return "YCbCr" if is_jfif else None


def _looks_like_ycbcr(page: TiffPage) -> bool:
    """The brightest parts of a slide have little colour, which YCbCr writes as (bright, 128, 128).

    Aperio's scanners, whose tiles are RGB, are known by how they number the components.
    """
    samples = []
    for stream in _streams(page, TILES_SAMPLED):
        if any(k in FRAMES and body[6::3] == APERIO_COMPONENTS for k, body in _markers(stream)):
            return False
        with suppress(ValueError, RuntimeError):  # damage is counted when the tile is read
            samples.append(decode(stream, page, "RGB")[::4, ::4].reshape(-1, 3))
    if not samples:
        return False
    values = np.concatenate(samples)
    first, *others = np.median(values[values[:, 0] >= np.percentile(values[:, 0], 98)], axis=0)
    return bool(first > BRIGHT and np.abs(np.subtract(others, NEUTRAL)).max() < NEARLY)


def _streams(page: TiffPage, most: int) -> Iterator[bytes]:
    """Of stored tiles from all over the page, the first one first."""
    lengths = page.databytecounts
    for start in range(0, len(lengths), math.ceil(len(lengths) / most)):
        index = next((at for at in range(start, len(lengths)) if lengths[at]), None)
        if index is None:
            return
        yield os.pread(page.parent.filehandle.fileno(), lengths[index], page.dataoffsets[index])


def _markers(stream: bytes) -> Iterator[tuple[int, bytes]]:
    """The kind and the body of each segment before the scan."""
    at = 2
    while at + 4 <= len(stream) and stream[at] == 0xFF and stream[at + 1] != START_OF_SCAN:
        end = at + 2 + int.from_bytes(stream[at + 2 : at + 4])
        yield stream[at + 1], stream[at + 4 : end]
        at = end
