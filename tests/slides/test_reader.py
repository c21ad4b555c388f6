import cv2
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from milbench.errors import SlideError
from milbench.slides import jpeg
from milbench.slides.reader import Slide, resolution
from milbench.slides.synthetic import paint_slide, write_slide


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    image = paint_slide(2048, 0.25, True, np.random.default_rng(0))
    for tile in (240, 256):
        write_slide(folder / f"{tile}.svs", image, 0.25, tile)
    tifffile.imwrite(folder / "deflate.tiff", image, tile=(256, 256), compression="zlib")
    return folder


def read(path, x, y, footprint, size, rough=False):
    with Slide(path) as slide:
        tile = np.empty((size, size, 3), np.uint8)
        slide.view(footprint, size, rough).read(x, y, tile)
    return tile


def read_directly(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(openslide.OpenSlide, "read_region")
        return read(*arguments)


def reference(path, x, y, level, span, size):
    with openslide.OpenSlide(path) as slide:
        region = slide.read_region((x, y), level, (span, span)).convert("RGB")
    return cv2.resize(np.asarray(region), (size, size), interpolation=cv2.INTER_AREA)


def difference(a, b):
    return np.abs(a.astype(int) - b).mean()


@given(
    st.sampled_from([240, 256]), st.integers(0, 1700), st.integers(0, 1700), st.integers(32, 340)
)
def test_the_direct_reader_matches_openslide_exactly(slides, tile, x, y, size):
    path = slides / f"{tile}.svs"
    assert np.array_equal(
        read_directly(path, x, y, size, size), reference(path, x, y, 0, size, size)
    )


@pytest.mark.parametrize("tile", [240, 256])
@pytest.mark.parametrize(
    ("footprint", "level", "span"), [(512, 0, 512), (1024, 1, 256), (400, 0, 400)]
)
def test_other_scales_match_openslide_with_area_resizing(slides, tile, footprint, level, span):
    path = slides / f"{tile}.svs"
    expected = reference(path, 616, 408, level, span, 256)
    assert np.array_equal(read_directly(path, 616, 408, footprint, 256), expected)
    rough = difference(read_directly(path, 616, 408, footprint, 256, True), expected)
    assert 0 < rough < 1.5 if span == 512 else rough == 0


def test_a_real_aperio_slide_with_rgb_tiles_and_shared_tables(real_data):
    path = real_data / "slides" / "CMU-1-Small-Region.svs"
    assert np.array_equal(
        read_directly(path, 999, 901, 256, 256), reference(path, 999, 901, 0, 256, 256)
    )
    assert (
        difference(
            read_directly(path, 900, 900, 512, 256, True), reference(path, 900, 900, 0, 512, 256)
        )
        < 1.5
    )


def test_each_stored_tile_is_decoded_once(slides, monkeypatch):
    decoded, decode = [], jpeg.JpegLevel._decode
    monkeypatch.setattr(jpeg.JpegLevel, "_decode", lambda s, i: decoded.append(i) or decode(s, i))
    with Slide(slides / "240.svs") as slide:
        view = slide.view(512, 256)
        for row, column in np.ndindex(4, 4):
            view.read(512 * column, 512 * row, np.empty((256, 256, 3), np.uint8))
    assert sorted(decoded) == list(range(81))


@pytest.mark.parametrize("name", ["256.svs", "deflate.tiff"])
def test_what_was_not_scanned_is_white(slides, name):
    tile = read(slides / name, 2000, 1000, 128, 128)
    assert (tile[:, 48:] == 255).all()
    assert np.array_equal(tile[:48, :48], reference(slides / name, 2000, 1000, 0, 48, 48))


@pytest.mark.parametrize("damage", [bytes(600), b"\xff\xd9" * 3], ids=["zeroed", "cut short"])
def test_a_damaged_tile_is_never_passed_on(slides, tmp_path, damage):
    data = bytearray((slides / "256.svs").read_bytes())
    with tifffile.TiffFile(slides / "256.svs") as file:
        start = file.pages[0].dataoffsets[27] + 1500
    data[start : start + len(damage)] = damage
    (tmp_path / "bad.svs").write_bytes(data)
    with pytest.raises(SlideError, match=r"damaged near \(768, 768\)"):
        read(tmp_path / "bad.svs", 768, 768, 256, 256)


@pytest.mark.parametrize(("stated", "message"), [(None, "no resolution"), (352.8, "impossible")])
def test_a_resolution_is_never_guessed(tmp_path, stated, message):
    write_slide(tmp_path / "a.svs", np.zeros((64, 64, 3), np.uint8), stated)
    with Slide(tmp_path / "a.svs") as slide:
        assert resolution(slide.path, slide.stated_mpp, 0.4) == 0.4
        with pytest.raises(SlideError, match=f"{message}.*dataset's `mpp`.*columns.*--mpp"):
            resolution(slide.path, slide.stated_mpp, None)
