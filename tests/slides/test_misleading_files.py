"""TIFFs whose tags or sizes mislead give the picture that was saved, and short tiles are damage."""

import cv2
import imagecodecs
import numpy as np
import polars as pl
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from formats import CM, IMAGE, read
from milbench.errors import SlideError
from milbench.features.tile_files import read_tiles, write_tiles
from milbench.reporting import heatmap
from milbench.slides import masks
from milbench.slides.reader import DamagedRegion, Slide
from milbench.slides.regions import Outline
from milbench.slides.tiling import Tiling, survey

TILE = 64
APERIO = {"description": "Aperio Image Library|MPP = 0.5", "metadata": None}
CONTAINERS = {"a.tif": {"metadata": None, **CM}, "a.ome.tif": CM, "a.svs": APERIO}


def write_jpeg_tiles(path, tag, bare=False, **encoding):
    def encoded(y, x):
        data = bytes(imagecodecs.jpeg8_encode(IMAGE[y : y + TILE, x : x + TILE], 95, **encoding))
        return data[:2] + data[4 + int.from_bytes(data[4:6]) :] if bare else data

    tiles = (encoded(TILE * row, TILE * column) for row, column in np.ndindex(9, 10))
    layout = {"shape": (576, 640, 3), "dtype": "u1", "tile": (TILE, TILE), "subsampling": (1, 1)}
    tifffile.imwrite(path, tiles, compression="jpeg", **layout, **CONTAINERS[path.name])
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC[tag])


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("bare", [False, True], ids=["marked", "bare"])
@pytest.mark.parametrize("tag", ["RGB", "YCBCR"])
@pytest.mark.parametrize(
    ("space", "subsampling"), [("YCBCR", "444"), ("YCBCR", "420"), ("RGB", "444")]
)
def test_jpeg_tiles_have_their_true_colours_whatever_the_tag(
    tmp_path, name, bare, tag, space, subsampling
):
    write_jpeg_tiles(tmp_path / name, tag, bare, outcolorspace=space, subsampling=subsampling)
    with Slide(tmp_path / name) as slide:
        assert slide.stated_mpp == 0.5
        assert bool(slide.corrections(256, 256)) == (tag != space)
        # The second reader takes over from the direct one where a tile is doubtful.
        for found in (read(slide, 0, 0, 300), slide._backend.reader(0, 300)(0, 0)):
            assert cv2.absdiff(found, IMAGE[:300, :300]).mean() < 3


def test_false_colours_that_cannot_be_traced_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.asarray(Image.fromarray(IMAGE).convert("YCbCr")))
    with Slide(tmp_path / "a.tif") as slide, pytest.raises(SlideError, match="labelled RGB"):
        survey(slide, 0.5, Tiling())


def write_pyramid(path, picture, scales, multiple, stated=False, fill=255, compression="jpeg"):
    with tifffile.TiffWriter(path) as file:
        for scale in scales:
            level = cv2.resize(picture, None, None, 1 / scale, 1 / scale, cv2.INTER_AREA)
            padding = [(0, -side % multiple) for side in level.shape[:2]]
            options = dict(CONTAINERS[path.name])
            if stated:
                options |= {"resolution": (2e4 / scale,) * 2, "resolutionunit": "centimeter"}
            if "ome" in path.name and scale == 1:
                options["subifds"] = len(scales) - 1
            file.write(
                np.pad(level, [*padding, (0, 0)], constant_values=fill),
                tile=(TILE, TILE),
                compression=compression,
                subfiletype=int(scale > 1 and path.name != "a.svs"),
                **options,
            )


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize(
    ("shape", "scales", "multiple", "options"),
    [
        ((320, 576), (1, 2, 4, 8), TILE, {"stated": True}),
        ((320, 576), (1, 2, 4, 8), TILE, {"fill": 0, "compression": "lzw"}),
        ((576, 576), (1, 2, 4, 8, 16), TILE, {"compression": "zlib"}),  # still in proportion
        ((384, 384), (1, 4), TILE, {}),  # of the size that a step of 3 would give
        ((384, 576), (1, 3), TILE, {}),
        ((600, 700), (1, 2, 4), TILE, {}),  # level 0 is padded too
        ((320, 560), (1, 2, 4), 80, {}),
        ((384, 576), (1, 1.5, 3), TILE, {"stated": True}),
    ],
    ids=str,
)
def test_padded_levels_lie_where_level_0_does(tmp_path, name, shape, scales, multiple, options):
    picture = IMAGE[: shape[0], : shape[1]]
    write_pyramid(tmp_path / name, picture, scales, multiple, **options)
    with Slide(tmp_path / name) as slide:
        assert [level.downsample for level in slide._backend.levels] == pytest.approx(scales)
        assert not slide.corrections(96, 96)
        size = int(96 / scales[-1])
        expected = cv2.resize(picture[192:288, 288:384], (size, size), interpolation=cv2.INTER_AREA)
        assert cv2.absdiff(read(slide, 288, 192, 96, size), expected).mean() < 6


def test_only_a_padded_pyramid_counts_as_corrected(tmp_path):
    for multiple, expected in ((1, ""), (TILE, "padded levels")):
        write_pyramid(tmp_path / "a.tif", IMAGE[:320, :576], (1, 2, 4, 8), multiple)
        with Slide(tmp_path / "a.tif") as slide:
            assert slide.corrections(128, 64) == expected


@given(
    st.lists(st.sampled_from([256, 384, 512]) | st.integers(150, 600), min_size=2, max_size=2),
    st.sampled_from([1.5, 2, 3, 4, 5]),
    st.sampled_from([np.floor, np.ceil]),
    st.sampled_from([IMAGE, np.full_like(IMAGE, 240)]),
)
def test_an_ordinary_pyramid_is_read_as_it_is(tmp_path_factory, size, step, rounded, picture):
    picture = picture[: size[1], : size[0]]
    with tifffile.TiffWriter(path := tmp_path_factory.mktemp("pyramid") / "a.svs") as file:
        for _ in range(4):
            level = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
            file.write(level, tile=(TILE, TILE), **APERIO)
            size = rounded(np.divide(size, step)).clip(1).astype(int).tolist()
    with Slide(path) as slide:
        assert not slide.corrections(4096, 1)


def test_a_level_of_unknown_scale_is_not_used(tmp_path):
    write_pyramid(tmp_path / "a.tif", IMAGE[:320, :576], (1, 2.6), TILE)
    with Slide(tmp_path / "a.tif") as slide:
        expected = cv2.resize(IMAGE[64:320, 256:512], (64, 64), interpolation=cv2.INTER_AREA)
        assert cv2.absdiff(read(slide, 256, 64, 256, 64), expected).mean() < 2


@pytest.mark.parametrize("layout", [{}, {"tile": (TILE, TILE), "compression": "lzw"}], ids=str)
@pytest.mark.parametrize("stretch", [(1, 2), (1.25, 1)])
@pytest.mark.parametrize("mpp", [0.5, 1])
def test_oblong_pixels_give_the_tiles_of_square_ones(tmp_path, layout, stretch, mpp):
    squeezed = cv2.resize(IMAGE, None, None, *np.divide(1, stretch), cv2.INTER_AREA)
    resolution = {"resolution": tuple(np.divide(2e4, stretch)), "resolutionunit": "centimeter"}
    tifffile.imwrite(tmp_path / "oblong.tif", squeezed, **resolution, **layout)
    tifffile.imwrite(tmp_path / "square.tif", IMAGE, **CM)
    with Slide(tmp_path / "oblong.tif") as oblong, Slide(tmp_path / "square.tif") as square:
        tiling = Tiling(mpp=mpp, size=int(100 / mpp / 2))
        tiles, expected = (survey(s, s.stated_mpp, tiling).tiles for s in (oblong, square))
        assert tiles.coords.tolist() == expected.coords.tolist()
        pair = (read(each, 300, 200, tiles.footprint, tiles.size) for each in (oblong, square))
        assert cv2.absdiff(*pair).mean() < 3
        assert oblong.corrections(100, 100) != square.corrections(100, 100)

    # Regions and masks are drawn in the file's own pixels.
    write_tiles(tmp_path / "tiles.h5", tiles, "node")
    (left, top), (right, bottom) = np.divide([(300, 200), (400, 300)], stretch).astype(int)
    ring = [[left, top], [right, top], [right, bottom], [left, bottom]]
    polygon = f'{{"type": "Polygon", "coordinates": [{np.array(ring).tolist()}]}}'
    (tmp_path / "a.json").write_text(polygon)
    mask = np.zeros(squeezed.shape[:2], np.uint8)
    mask[top:bottom, left:right] = 1
    tifffile.imwrite(tmp_path / "mask.tif", mask)
    for name in ("a.json", "mask.tif"):
        shares = Outline(tmp_path / name).shares(read_tiles(tmp_path / "tiles.h5"))
        np.testing.assert_allclose(shares, (tiles.coords == (300, 200)).all(1), atol=0.03)
    table = pl.DataFrame({"x": [300], "y": [200], "score": [1.0], "percentile": [50.0]})
    (drawn,) = heatmap._geojson(table, tiles, tiles.offset)["features"]
    assert drawn["geometry"]["coordinates"][0][:4] == ring


def shorten(path):
    """The file stays whole, but one segment is said to end early."""
    with tifffile.TiffFile(path, mode="r+") as file:
        page = file.pages.first
        tag = page.tags["TileByteCounts" if page.is_tiled else "StripByteCounts"]
        lengths = list(tag.value)
        lengths[len(lengths) // 2] //= 2
        tag.overwrite(lengths)


LOSSLESS = [None, "lzw", "zlib", "packbits", "zstd", "lzma", "png", "lerc"]
CODECS = [{"compression": c} for c in (*LOSSLESS, "jpeg", "jpeg2000", "webp", "jpegxl", "jpegxr")]
CODECS += [{"compression": "lzw", "predictor": True}]


@pytest.mark.parametrize("codec", CODECS, ids=str)
@pytest.mark.parametrize("layout", [{"tile": (TILE, TILE)}, {"rowsperstrip": 32}, {}], ids=str)
def test_a_segment_that_decodes_short_is_damage(tmp_path, codec, layout):
    picture = IMAGE[200:328, 200:328].copy()
    picture[-40:] = 0  # which is how padding looks
    for path in (tmp_path / "a.tif", tmp_path / "a.ome.tif"):
        tifffile.imwrite(path, picture, **codec, **layout)
        with Slide(path) as slide:
            assert cv2.absdiff(read(slide, 0, 0, 128), picture).mean() < 4
        masks.read_mask(path)
        shorten(path)
        with pytest.raises(DamagedRegion), Slide(path) as slide:
            read(slide, 0, 0, 128)
        with pytest.raises(SlideError, match="is damaged"):
            masks.read_mask(path)


@pytest.mark.parametrize("compression", ["group3", "group4", "tiff_ccitt", "packbits"])
def test_a_short_mask_of_one_bit_is_damage(tmp_path, compression):
    inside = IMAGE[200:300, 200:301, 1] > 150
    Image.fromarray(inside).save(path := tmp_path / "a.tif", compression=compression)
    assert np.array_equal(masks.read_mask(path).codes, inside)
    shorten(path)
    with pytest.raises(SlideError, match="is damaged"):
        masks.read_mask(path)
