"""Unusable and damaged slides fail alone, with their cause."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile

from formats import IMAGE, PLANES, TIFFS, read, write_formats
from milbench.errors import SlideError
from milbench.slides import reader
from milbench.slides.probe import Header, conflict, probe
from milbench.slides.reader import DamagedRegion, Slide
from milbench.slides.scanners import ScannerBackend
from milbench.slides.synthetic import write_slide
from milbench.slides.tiling import Tiling, survey


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_formats(tmp_path_factory.mktemp("formats"))


@pytest.mark.parametrize("name", [*TIFFS, "a.svs", "a [1].png", "a.jpg"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.98])
def test_empty_and_half_copied_files_are_called_that(folder, tmp_path, name, share):
    data = (folder / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * share)])
    cause = "half-copied" if share else "is empty"
    with pytest.raises(SlideError, match=cause), Slide(tmp_path / name) as slide:
        slide.thumbnail(64)


def test_other_unusable_files_get_their_cause(folder, tmp_path, monkeypatch):
    for name in ("page.svs", "page.png", "alone.vsi", "alone.mrxs", "page.czi", "page.dcm"):
        (tmp_path / name).write_text("<html>Please sign in</html>")
    tifffile.imwrite(tmp_path / "deep.tiff", IMAGE.astype(np.uint16))
    causes = {
        "page.svs": "no slide format",
        "page.png": "no PNG",
        "page.czi": "cannot be read as CZI",
        "page.dcm": "cannot be read as DCM",
        "alone.vsi": "folder _alone_",
        "alone.mrxs": "folder alone",
        "absent.svs": "No such file",
        "deep.tiff": "8-bit RGB",
    }
    for name, cause in causes.items():
        with pytest.raises(SlideError, match=cause):
            Slide(tmp_path / name)
    monkeypatch.setattr(reader, "MAX_SIDE", 699)
    with pytest.raises(SlideError, match="limit is 699"):
        Slide(folder / "a.svs")
    monkeypatch.setitem(sys.modules, "pyvips", None)
    with pytest.raises(SlideError, match=r"pyvips\[binary\]"):
        Slide(folder / "a.jpg")


def test_fluorescence_is_refused_as_such(tmp_path):
    glow = np.zeros_like(IMAGE)
    glow[..., 2] = 243 - IMAGE[..., 0].clip(0, 243)
    write_slide(tmp_path / "rgb.svs", glow, 0.5)
    tifffile.imwrite(tmp_path / "two.ome.tiff", PLANES[:2], tile=(64, 64), metadata={"axes": "CYX"})
    tifffile.imwrite(tmp_path / "grey.tiff", PLANES[0].astype(np.uint16), tile=(64, 64))
    stated = {"axes": "CYX", "Channel": {"ContrastMethod": ["Fluorescence"] * 3}}
    tifffile.imwrite(tmp_path / "three.ome.tiff", PLANES, photometric="minisblack", metadata=stated)
    for path in tmp_path.iterdir():
        with pytest.raises(SlideError, match="fluorescence"), Slide(path) as slide:
            survey(slide, 0.5, Tiling())


def corrupt(path, level, *tiles):
    data = bytearray(path.read_bytes())
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[level]
    for tile in tiles:
        start, length = page.dataoffsets[tile], page.databytecounts[tile]
        data[start + length // 2 : start + length] = bytes(length - length // 2)
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "compression"),
    [("a.tiff", "zlib"), ("a.tiff", "jpeg"), ("a.ome.tiff", "zlib"), ("a.ome.tiff", "jpeg")],
)
def test_a_corrupt_tile_fails_alone_among_threads(tmp_path, name, compression):
    tifffile.imwrite(tmp_path / name, IMAGE[:576, :640], tile=(64, 64), compression=compression)
    sound = tifffile.imread(tmp_path / name)
    corrupt(tmp_path / name, 0, 33, 45)

    def is_damaged(index):
        tile, y, x = np.empty((64, 64, 3), np.uint8), index // 10 * 64, index % 10 * 64
        try:
            view.read(x, y, tile)
        except DamagedRegion:
            return True
        assert np.array_equal(tile, sound[y : y + 64, x : x + 64])
        return False

    with Slide(tmp_path / name) as slide, ThreadPoolExecutor(4) as pool:
        view = slide.view(64, 64)
        found = np.reshape(list(pool.map(is_damaged, list(range(90)) * 3)), (3, 90))
    assert [np.flatnonzero(each).tolist() for each in found] == [[33, 45]] * 3


def test_a_blank_tile_that_is_all_zero_bits_is_not_corrupt(tmp_path):
    blank = np.full((512, 512, 3), 240, np.uint8)
    options = {"compression": "jpeg", "compressionargs": {"optimize": True}}
    tifffile.imwrite(path := tmp_path / "a.ome.tiff", blank, tile=(512, 512), **options)
    assert bytes(512) in path.read_bytes()
    with Slide(path) as slide:
        assert np.array_equal(read(slide, 0, 0, 512), blank)


def test_damage_costs_the_tiles_that_it_touches(tmp_path):
    def tiles(**settings):
        with Slide(path) as slide:
            return survey(slide, 0.5, Tiling(size=64, **settings)).tiles

    write_slide(path := tmp_path / "a.svs", IMAGE, 0.5, tile=64)
    whole = set(map(tuple, tiles().coords.tolist()))
    corrupt(path, 1, 4)
    assert set(map(tuple, tiles().coords.tolist())) == whole
    assert not tiles().damaged
    corrupt(path, 0, 4 * 11 + 5)
    assert tiles().damaged == [(320, 256)]
    assert set(map(tuple, tiles().coords.tolist())) == whole - {(320, 256)} != whole
    scattered = tiles(random=2000, min_tissue=0).coords
    assert np.abs(scattered - (320, 256)).max(1).min() >= 64
    with pytest.raises(SlideError, match=r"\(320, 256\).*max_damaged"):
        tiles(max_damaged=0.01)


def test_a_slide_that_kills_its_reader_fails_alone(folder, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.addaudithook(lambda e, a: e == 'open' and 'fatal' in str(a[0]) and os._exit(139))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "empty.svs").touch()
    fatal = Path(shutil.copy(folder / "a.svs", tmp_path / "fatal.svs"))
    first, crashed, empty, last = probe(
        [folder / "a.svs", fatal, tmp_path / "empty.svs", folder / "a.jpg"]
    )
    assert (first, last) == (Header(0.5, 0, 700, 600), Header(0, 0, 700, 600))
    assert "fatal.svs crashed" in crashed
    assert "is empty" in empty
    monkeypatch.delattr(subprocess, "run")
    assert probe([]) == []


def test_a_resolution_at_odds_with_the_objective_is_flagged():
    assert "0.23 µm/px at 20x" in conflict(Header(0.23, 20, 1, 1))
    assert conflict(Header(0.5, 40, 1, 1))
    for mpp, objective in ((0.23, 40), (0.504, 20), (0.108, 60), (0.25, 0), (0, 20)):
        assert conflict(Header(mpp, objective, 1, 1)) is None


def test_real_files_work_or_name_their_fault(real_data, tmp_path):
    folder = real_data / "slides"
    with Slide(folder / "CMU-1-Small-Region.svs") as slide:
        expected = read(slide, 900, 900, 512, 256)
    # The DICOM copy is mislabelled. With the remedy that its message gives, it is the same slide.
    with pytest.raises(SlideError, match="labelled YCbCr"):
        Slide(folder / "CMU-1-dicom")
    for part in (folder / "CMU-1-dicom").iterdir():
        (tmp_path / part.name).write_bytes(part.read_bytes().replace(b"YBR_FULL", b"RGB     "))
    for path in (*folder.glob("CMU*.tiff"), tmp_path):
        with Slide(path) as slide:
            assert cv2.absdiff(read(slide, 900, 900, 512, 256), expected).mean() < 6
    second = ScannerBackend(tmp_path)
    assert second.mpp == pytest.approx((0.499, 0.499))
    assert (
        cv2.absdiff(second.reader(0, 512)(900, 900).mean((0, 1)), expected.mean((0, 1))).max() < 1
    )
    for path in (*folder.glob("*.ndpi"), *folder.glob("vsi/*.vsi")):
        with pytest.raises(SlideError, match="fluorescence"):
            Slide(path)
