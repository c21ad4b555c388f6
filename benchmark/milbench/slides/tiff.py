"""TIFF and OME-TIFF through tifffile: tiled or striped, in any compression that it knows."""

import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC, TiffFile, TiffPage

from milbench.errors import SlideError, describe
from milbench.slides import backend, jpeg_colours, pyramid
from milbench.slides.backend import Backend, DamagedRegion, Level, ReadSquare
from milbench.slides.segments import Segments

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
        tiff.pages.cache = True  # or each look at the pages would parse them again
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


def tiled_levels(tiff: TiffFile, vendor: str) -> list[TiffPage]:
    """The pages that OpenSlide takes for the levels of an Aperio or a generic TIFF."""
    pages = [page for page in tiff.pages if isinstance(page, TiffPage) and page.is_tiled]
    pages[1:] = [page for page in pages[1:] if page.is_reduced or vendor == "aperio"]
    return sorted(pages, key=lambda page: -page.imagewidth)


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
    def __init__(self, path: Path, tiff: TiffFile, pages: Sequence[TiffPage] = ()) -> None:
        """`pages` are the levels, where tifffile is not to find them."""
        self._tiff = tiff
        self._open: list[Segments] = []
        chosen = 0 if pages else largest_series(tiff)
        stored = [[page] for page in pages] or [
            _planes(path, level) for level in tiff.series[chosen].levels
        ]
        base = self._first = stored[0][0].keyframe
        scales = pyramid.downsamples([planes[0] for planes in stored])
        self._pages, self.levels, self.corrections = [], [], {}
        for planes, scale in zip(stored, scales, strict=True):
            key = planes[0].keyframe
            if scale:
                self._pages.append(planes)
                self.levels.append(Level(key.imagewidth, key.imagelength, scale))
            if scale != (apparent := pyramid.by_size(base, key)):
                self.corrections.setdefault("padded levels", min(apparent, scale or apparent))
            # tifffile itself sets JFIF strips right.
            if jpeg_colours.mistagged(key) and (key.is_tiled or not key.is_jfif):
                self.corrections.setdefault("colour space", apparent)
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
        planes = [Segments(page, span) for page in pages]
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
