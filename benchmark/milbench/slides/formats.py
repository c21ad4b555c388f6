"""Chooses the library that reads a slide, or says why none can."""

from contextlib import ExitStack, suppress
from pathlib import Path

import openslide
import tifffile

from milbench.errors import SlideError
from milbench.slides import backend, images, scanners, tiff
from milbench.slides.backend import Backend
from milbench.slides.naming import PICTURE_SUFFIXES, companion_folder
from milbench.slides.open_slide import OpenSlideBackend

PLAIN_TIFF_VENDORS = (None, "aperio", "generic-tiff")
DEFLATE = (tifffile.COMPRESSION.ADOBE_DEFLATE, tifffile.COMPRESSION.DEFLATE)
DICOM_HEADER_BYTES = 2**16


def open_backend(path: Path, resources: ExitStack) -> Backend:
    backend.check_not_empty(path)
    suffix = path.suffix.lower()
    if path.is_dir() or suffix == ".dcm":
        return _dicom(path)
    is_tiff = tiff.is_tiff(path)
    if suffix in PICTURE_SUFFIXES and not is_tiff:
        return images.ImageBackend(path)
    _check_companion(path)
    if suffix in scanners.DRIVERS:
        if suffix == ".czi":
            with suppress(openslide.OpenSlideError):
                return OpenSlideBackend(path)
        return scanners.ScannerBackend(path)
    try:
        return _tiff(path, resources) if is_tiff else OpenSlideBackend(path)
    except openslide.OpenSlideUnsupportedFormatError as error:
        raise SlideError(
            f"{path.name} is in no slide format that is known here, whatever its name says. "
            "Copy it again, or convert it to a pyramidal TIFF."
        ) from error
    except openslide.OpenSlideError as error:
        raise SlideError(
            f"OpenSlide cannot open {path.name} ({error}). "
            "Copy it again, or convert it to a pyramidal TIFF."
        ) from error


def _tiff(path: Path, resources: ExitStack) -> Backend:
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor not in PLAIN_TIFF_VENDORS:
        if vendor == "hamamatsu":
            with tifffile.TiffFile(path) as file:
                tiff.check_brightfield(path, file)
        try:
            return OpenSlideBackend(path)
        except openslide.OpenSlideError:
            tiff.open_whole(path).close()  # the likeliest cause
            raise
    file = resources.enter_context(tiff.open_whole(path))
    tiff.check_brightfield(path, file)
    if vendor == "aperio":
        return _corrected(path, file, vendor, OpenSlideBackend(path, file))
    if vendor and tiff.is_plain(file):
        with suppress(openslide.OpenSlideError):  # a compression that it lacks
            opened = OpenSlideBackend(path, file)
            # libtiff skips Deflate's checksum, and so would pass on a corrupt tile.
            deflated = file.pages.first.compression in DEFLATE
            if not deflated or len(file.series[0].levels) < len(opened.levels):
                return _corrected(path, file, vendor, opened)
            opened.close()
    return tiff.TiffBackend(path, file)


def _corrected(path: Path, file: tifffile.TiffFile, vendor: str, opened: Backend) -> Backend:
    """OpenSlide believes a page's size and its colour tag. Where they mislead, tifffile reads."""
    with ExitStack() as unused:
        unused.callback(opened.close)
        own = tiff.TiffBackend(path, file, tiff.tiled_levels(file, vendor))
        if own.corrections:
            own.mpp, own.objective = opened.mpp, opened.objective
            return own
        unused.pop_all()
    return opened


def _dicom(path: Path) -> Backend:
    files = [path]
    if path.is_dir():
        files = list(path.glob("[!.]*.[dD][cC][mM]"))
        if not files:
            raise SlideError(f"{path.name} is a folder without .dcm files, not a DICOM slide.")
    for each in files:
        backend.check_not_empty(each)
    try:
        opened = OpenSlideBackend(max(files, key=lambda each: each.stat().st_size))
    except openslide.OpenSlideError:
        return scanners.ScannerBackend(path)
    series = opened.properties.get("dicom.SeriesInstanceUID", "").encode()
    for each in files:
        with each.open("rb") as file:
            if len(files) > 1 and series not in file.read(DICOM_HEADER_BYTES):
                opened.close()
                raise scanners.several_series(path)
    return opened


def _check_companion(path: Path) -> None:
    """Without its folder, a VSI file would pass off its small preview as the slide."""
    if (folder := companion_folder(path)) and not path.with_name(folder).is_dir():
        raise SlideError(f"{path.name} keeps its pixels in a folder {folder}. Copy that beside it.")
