"""TIFF and OME-TIFF through tifffile: tiled or striped, in any compression that it knows."""

import math
import os
import re
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from milbench.errors import SlideError, describe
from milbench.slides import backend, jpeg
from milbench.slides.backend import Backend, DamagedRegion, Level, ReadSquare

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_SEGMENT_BYTES = 2**31
NDPI_FILTER_SET = 65434
APERIO_MPP = re.compile(r"\|MPP = (\d+\.?\d*)")
MICRONS = {"m": 1e6, "cm": 1e4, "mm": 1e3, "nm": 1e-3, "inch": 25400, "centimeter": 1e4}
MICRONS |= dict.fromkeys(("µm", "μm", "um", "micron", "microns", "\\u00B5m", "micrometer"), 1)
MICRONS |= {"millimeter": 1e3}


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in MAGIC


def open_whole(path: Path) -> TiffFile:
    """Refuses a file whose directories or pixels lie beyond its end."""
    tiff = None
    try:
        tiff = TiffFile(path)
        pages = [page for page in tiff.pages if isinstance(page, TiffPage)]
        pages += [sub for page in pages for sub in page.pages or () if isinstance(sub, TiffPage)]
        file = tiff.filehandle
        ends = [np.add(page.dataoffsets, page.databytecounts).max() for page in pages]
        if ends and max(ends) <= file.size:
            file.seek(tiff.pages.next_page_offset or 0)
            if file.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize):
                return tiff
    except (ValueError, LookupError, struct.error):
        pass  # a directory breaks off
    if tiff is not None:
        tiff.close()
    raise backend.cut_short(path)


def check_brightfield(path: Path, tiff: TiffFile) -> None:
    """By what the file says of itself. OpenSlide would show any of these as RGB."""
    page = tiff.pages.first
    if tiff.is_ndpi and (filters := page.tags.valueof(NDPI_FILTER_SET)):
        raise backend.not_brightfield(path, f"it was scanned through the filter {filters.strip()}")
    for channel in _ome(tiff, "Image").findall("{*}Pixels/{*}Channel"):
        modes = (channel.get(key, "") for key in ("ContrastMethod", "IlluminationType"))
        # Converters copy such words to the RGB channel of brightfield scans, too.
        if page.samplesperpixel == 1 and "fluorescence" in " ".join(modes).lower():
            raise backend.not_brightfield(path, "its OME metadata says so")


def is_plain(tiff: TiffFile) -> bool:
    """Whether OpenSlide, as a reader of generic TIFF, would see all that there is to see."""
    page = tiff.pages.first
    rgb = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and page.dtype == np.uint8
    turned = page.tags.valueof("Orientation", 1) != 1  # libtiff would turn each tile on its own
    more = tiff.is_ome or tiff.is_imagej or page.subifds or largest_series(tiff)
    return rgb and not (turned or more)


def largest_series(tiff: TiffFile) -> int:
    """The others are labels and overviews."""
    areas = [each.keyframe.imagewidth * each.keyframe.imagelength for each in tiff.series]
    return areas.index(max(areas))


def check_decodable(path: Path, key: TiffPage) -> None:
    if key.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise SlideError(
            f"{path.name} has an unknown compression ({key.compression}). Export it with JPEG."
        )
    if math.prod(key.chunks) > MAX_SEGMENT_BYTES and not key.is_final:
        raise SlideError(
            f"{path.name} is compressed in pieces of {math.prod(key.chunks) / 1e9:.1f} GB. "
            "Convert it: vips tiffsave IN OUT.tiff --tile --pyramid --bigtiff."
        )


def _ome(tiff: TiffFile, tag: str, index: int = 0) -> ElementTree.Element:
    found = ElementTree.fromstring(tiff.ome_metadata or "<none/>").findall(f".//{{*}}{tag}")
    return found[index] if index < len(found) else ElementTree.Element(tag)


class TiffBackend(Backend):
    def __init__(self, path: Path, tiff: TiffFile) -> None:
        self._tiff = tiff
        self._open: list[_Segments] = []
        chosen = largest_series(tiff)
        self._pages = [_planes(path, level) for level in tiff.series[chosen].levels]
        base = self._first = self._pages[0][0].keyframe
        self.levels = []
        for pages in self._pages:
            width, height = pages[0].keyframe.imagewidth, pages[0].keyframe.imagelength
            downsample = (base.imagewidth / width + base.imagelength / height) / 2
            self.levels.append(Level(width, height, downsample))
        self.sequential = not base.is_tiled
        self.mpp = self._resolution(chosen)
        self.objective = float(_ome(tiff, "Objective").get("NominalMagnification", 0))

    def _resolution(self, series: int) -> tuple[float, float]:
        pixels = _ome(self._tiff, "Pixels", series)
        x, y = (
            float(pixels.get(key, 0)) * MICRONS.get(pixels.get(f"{key}Unit", "µm"), 0)
            for key in ("PhysicalSizeX", "PhysicalSizeY")
        )
        if not x and (aperio := APERIO_MPP.search(self._first.description)):
            x = y = float(aperio[1])
        if not x:
            unit = getattr(self._first.tags.valueof("ResolutionUnit"), "name", "").lower()
            microns = MICRONS.get((self._tiff.imagej_metadata or {}).get("unit", unit), 0)
            x, y = (microns / each if each else 0 for each in self._first.resolution)
        return x, y

    def reader(self, level: int, span: int) -> ReadSquare:
        pages, downsample = self._pages[level], self.levels[level].downsample
        planes = [_Segments(self._tiff.filehandle.fileno(), page, span) for page in pages]
        self._open += planes

        def read(x: int, y: int) -> np.ndarray:
            square = backend.white(span)
            for channel, plane in enumerate(planes):
                target = square if len(planes) == 1 else square[..., channel : channel + 1]
                try:
                    plane.read(round(x / downsample), round(y / downsample), target)
                except (ValueError, RuntimeError) as error:  # imagecodecs raises the latter
                    raise DamagedRegion.near(x, y, describe(error)) from error
            return square

        return read

    def page(self, level: int) -> TiffPage | None:
        first, *others = self._pages[level]
        return None if others else first.aspage()

    def icc_profile(self) -> bytes | None:
        return self._first.iccprofile

    def close(self) -> None:
        for segments in self._open:  # the file is closed by whoever opened it
            segments.forget()


def _planes(path: Path, level: tifffile.TiffPageSeries) -> list[Any]:
    """One RGB page, or one page each for red, green and blue; of the first focal plane."""
    key, channels = level.keyframe, level.sizes.get("C", 1)
    apart = key.samplesperpixel == 1 and channels == 3 and key.dtype == np.uint8
    coloured = key.samplesperpixel in (3, 4) or key.photometric == PHOTOMETRIC.PALETTE
    if not apart and (not coloured or channels > 1):
        found = f"channels: {channels * key.samplesperpixel}, of type {key.dtype}"
        raise backend.not_brightfield(path, found)
    jpeg_colours = key.photometric == PHOTOMETRIC.YCBCR and "JPEG" in getattr(
        key.compression, "name", ""
    )
    if key.dtype != np.uint8 or not (apart or jpeg_colours or key.photometric == PHOTOMETRIC.RGB):
        raise SlideError(f"{path.name} does not hold 8-bit RGB pixels. Export it as such.")
    check_decodable(path, key)
    stride = math.prod(level.shape[level.axes.index("C") + 1 : -2]) if apart else 1
    pages = [level[channel * stride] for channel in range(3 if apart else 1)]
    if any(page is None or page.parent is not level.parent for page in pages):
        raise SlideError(f"{path.name} keeps channels in other files. Export it as one RGB file.")
    return pages


class _Segments:
    """A page's tiles or strips. Squares that are read from top to bottom decode none twice."""

    def __init__(self, file: int, page: Any, span: int) -> None:
        key = self._key = page.keyframe
        self._file, self._offsets, self._lengths = file, page.dataoffsets, page.databytecounts
        self._planes = key.shaped[0]
        self._width = key.tilewidth or key.imagewidth
        self._height = key.tilelength or key.rowsperstrip
        if key.is_final and not key.is_tiled:  # raw rows, often all in one strip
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
        if key.is_final and not key.is_tiled:
            pixels = np.frombuffer(data, np.uint8).reshape(1, key.imagewidth, -1)
        else:
            is_jpeg = key.compression == tifffile.COMPRESSION.JPEG
            if is_jpeg and jpeg.is_broken(data, key.jpegtables):
                raise ValueError("a JPEG tile breaks off")
            pixels = key.decode(data, index, jpegtables=key.jpegtables)[0][0]
        return self._opaque(pixels)

    def _opaque(self, pixels: np.ndarray) -> np.ndarray:
        (kind, *_) = self._key.extrasamples or [EXTRASAMPLE.UNASSALPHA]  # OpenCV does not say
        if pixels.shape[-1] == 4 and kind != EXTRASAMPLE.UNSPECIFIED:
            return backend.on_white(pixels, premultiplied=kind == EXTRASAMPLE.ASSOCALPHA)
        return pixels[..., :3]
