import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from milbench.errors import SlideError
from milbench.features.tile_files import read_tiles, write_tiles
from milbench.pipeline.workers.tiler import TileJob, Tiler, sample_tiles
from milbench.runtime.work import Seat
from milbench.slides import overview
from milbench.slides.reader import Slide
from milbench.slides.synthetic import paint_slide, write_slide
from milbench.slides.tiling import Recipe, Tiling, survey
from milbench.storage import OutputFolder

SEAT = Seat("here", "cpu", 1, 0)
PINK, PALE, GLASS, YELLOWED = (200, 110, 170), (232, 212, 232), (240, 240, 240), (240, 236, 216)


def tiles_of(folder, mpp=0.5, stain=PINK, glass=GLASS, seed=0, **tiling):
    """The tiles of a slide whose tissue spans 256-640 µm across and 128-384 µm down."""
    image = np.full((round(600 / mpp), round(800 / mpp), 3), glass, np.uint8)
    image[round(128 / mpp) : round(384 / mpp), round(256 / mpp) : round(640 / mpp)] = stain
    write_slide(folder / "a.svs", image, mpp)
    with Slide(folder / "a.svs") as slide:
        return survey(slide, mpp, Tiling(**tiling), [seed]).tiles


@pytest.mark.parametrize("mpp", [0.25, 0.5, 0.32])
@pytest.mark.parametrize(
    ("tissue", "glass"), [(PINK, GLASS), (PALE, GLASS), (PINK, YELLOWED), (PINK, (0, 0, 0))]
)
def test_the_same_microns_are_tiled_at_any_scan_resolution(tmp_path, mpp, tissue, glass):
    tiles = tiles_of(tmp_path, mpp, tissue, glass)
    expected = [(x, y) for y in (128, 256) for x in (256, 384, 512)]
    np.testing.assert_allclose(tiles.coords * mpp, expected)
    assert tiles.mpp == pytest.approx(0.5)


@pytest.mark.parametrize("colour", [PINK, PALE])
def test_tissue_that_fills_the_frame_is_kept(tmp_path, colour):
    grain = np.random.default_rng(0).normal(0, 6, (75, 100, 1)).repeat(16, 0).repeat(16, 1)
    write_slide(tmp_path / "a.svs", (colour + grain).clip(0, 254).astype(np.uint8), 0.5)
    with Slide(tmp_path / "a.svs") as slide:
        assert len(survey(slide, 0.5, Tiling()).tiles.coords) == 6 * 4


def test_bare_glass_has_no_tiles_unless_all_are_asked_for(tmp_path):
    assert len(tiles_of(tmp_path, stain=GLASS).coords) == 0
    assert len(tiles_of(tmp_path, stain=GLASS, min_tissue=0).coords) == 6 * 4


def test_random_tiles_are_distinct_seeded_and_on_tissue(tmp_path):
    first, again, other = (
        tiles_of(tmp_path, random=80, min_tissue=0.75, seed=s) for s in (0, 0, 1)
    )
    assert len(np.unique(first.coords, axis=0)) == 80
    assert np.array_equal(first.coords, again.coords)
    assert not np.array_equal(first.coords, other.coords)
    overlap = np.minimum(first.coords + 256, (1280, 768)) - np.maximum(first.coords, (512, 256))
    assert (overlap.prod(1) / 256**2).min() > 0.65


def test_a_near_miss_is_not_resampled_and_a_coarse_scan_only_on_request():
    assert Tiling().footprint(0.2456) == 512
    assert Tiling(tolerance=0).footprint(0.2456) == 521
    assert Tiling().footprint(0.504) == 256
    assert Tiling(coarser_slides="upsample").footprint(1.0) == 128
    with pytest.raises(SlideError, match="coarser"):
        Tiling().footprint(1.0)


@pytest.mark.parametrize("threshold", [None, 200])
def test_the_green_channel_finds_the_same_tissue(tmp_path, threshold):
    found = tiles_of(tmp_path, tissue="green", green_threshold=threshold, min_tissue=0.75)
    assert np.array_equal(found.coords, tiles_of(tmp_path).coords)
    assert not len(tiles_of(tmp_path, tissue="green", green_threshold=100).coords)


@pytest.mark.parametrize("random", [None, 30])
def test_the_entropy_filter_drops_blur(tmp_path, random):
    image = paint_slide(3200, 0.5, True, np.random.default_rng(0))[1088:2112, 832:2368].copy()
    image[:, 768:] = cv2.GaussianBlur(image[:, 768:], (0, 0), 60)
    write_slide(tmp_path / "a.svs", image, 0.5)
    with Slide(tmp_path / "a.svs") as slide:
        coords = survey(slide, 0.5, Tiling(min_entropy=5.5, random=random)).tiles.coords
    assert coords[:, 0].max() < 768
    assert len(coords) >= (random or 12)


def test_a_crop_keeps_the_tiles_that_lie_wholly_in_the_centre(tmp_path):
    whole, centre = (tiles_of(tmp_path, glass=PINK, size=100, crop=c).coords for c in (1, 0.5))
    inside = ((whole >= (400, 300)) & (whole + 100 <= (1200, 900))).all(1)
    assert np.array_equal(centre, whole[inside])
    assert len(centre) == 8 * 6


@pytest.mark.parametrize("shape", [(1, 1), (40, 900), (255, 255)])
def test_a_slide_smaller_than_a_tile_has_none(tmp_path, shape):
    tifffile.imwrite(tmp_path / "a.tiff", np.full((*shape, 3), PINK, np.uint8), photometric="rgb")
    with Slide(tmp_path / "a.tiff") as slide:
        assert survey(slide, 0.5, Tiling(random=5)).tiles.coords.shape == (0, 2)


@pytest.mark.parametrize(("cheap", "shape"), [(2**25, (576, 768)), (0, (75, 100))])
def test_the_tiler_leaves_a_thumbnail_even_without_tissue(tmp_path, monkeypatch, cheap, shape):
    monkeypatch.setattr(overview, "CHEAP_PIXELS", cheap)
    tiles_of(tmp_path, stain=(120, 120, 120))
    output, recipe = OutputFolder(tmp_path), Recipe(Tiling(), None, 0)
    key = recipe.key(Tiler(output, SEAT)(TileJob(tmp_path / "a.svs", None, recipe, 0.5)), 0.5)
    assert not len(read_tiles(output.tiles(key)).coords)
    grey = cv2.imread(output.thumbnail(key), cv2.IMREAD_GRAYSCALE)
    assert grey.shape == shape
    box = np.divide(cv2.boundingRect((grey < 180).view(np.uint8)), shape[1] / 800)
    np.testing.assert_allclose(box, (256, 128, 384, 256), atol=8)


def test_a_sample_leaves_out_corrupt_tiles(tmp_path):
    write_tiles(tmp_path / "tiles.h5", tiles_of(tmp_path), "here")
    with tifffile.TiffFile(tmp_path / "a.svs") as tiff, (tmp_path / "a.svs").open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[7 + 2])
        file.write(bytes(300))
    sample = sample_tiles(tmp_path / "a.svs", tmp_path / "tiles.h5", 64)
    assert len(sample) == 5
    assert np.abs(sample.astype(int) - PINK).max() < 4


@given(st.integers(70, 450), st.integers(70, 450))
def test_a_fragment_is_kept_wherever_the_grid_cuts_it(tmp_path_factory, x, y):
    image = cv2.circle(np.full((640, 640, 3), GLASS, np.uint8), (x, y), 60, PINK, cv2.FILLED)
    write_slide(path := tmp_path_factory.mktemp("fragment") / "a.svs", image, 1)
    with Slide(path) as slide:
        coords = survey(slide, 1, Tiling(mpp=1, size=128)).tiles.coords
    assert len(coords) in (1, 2)
    assert np.abs(coords + 64 - (x, y)).max() <= 64 + 8
