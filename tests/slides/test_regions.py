import json

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from drawn import GRID, HOLE, OTHER, OUTER, TILES, aperio, feature, overlap, ring
from milbench.cohort.dataset import Regions
from milbench.errors import SlideError
from milbench.slides import masks
from milbench.slides.reader import Slide
from milbench.slides.regions import Outline
from milbench.slides.synthetic import write_slide
from milbench.slides.tiling import Recipe, Tiles, Tiling, survey
from milbench.storage import Digests, OutputFolder
from milbench.study.intake import find_outlines


def asap(*annotations):
    body = ""
    for group, box in annotations:
        points = [
            f'<Coordinate Order="{i}" X="{x},0" Y="{y}"/>' for i, (x, y) in enumerate(ring(*box))
        ]
        body += f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>'
        body += "".join(points[::2] + points[1::2]) + "</Coordinates></Annotation>"
    return f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"


FEATURES = [feature("red", [ring(*OUTER), ring(*HOLE)]), feature("green", [ring(*OTHER)])]
TEXTS = {
    "collection.geojson": json.dumps({"type": "FeatureCollection", "features": FEATURES}),
    "list.json": "\ufeff" + json.dumps(FEATURES),
    "aperio.xml": aperio(
        ("red", (ring(*OUTER), 'Type="0"'), (ring(*HOLE), 'NegativeROA="1"')),
        ("green", ([OTHER[:2], OTHER[2:]], 'Type="1"'), (ring(0, 0, 99, 99), 'Type="4"')),
    ),
    "asap.xml": asap(("red", OUTER), ("_2", HOLE), ("green", OTHER)),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regions")
    for name, text in TEXTS.items():
        (folder / name).write_text(text, encoding="utf-8")
    mask = np.zeros((800, 1000, 3), np.uint8)
    for (left, top, right, bottom), colour in (
        (OUTER, (255, 0, 0)),
        (HOLE, 0),
        (OTHER, (0, 255, 0)),
    ):
        mask[top:bottom, left:right] = colour
    Image.fromarray(mask).save(folder / "full.png")
    Image.fromarray(mask[::10, ::10]).convert("P").save(folder / "palette.png")
    Image.fromarray(mask[::5, ::5]).save(folder / "small.tiff")
    Image.fromarray(mask[..., 0] // 255 + mask[..., 1] // 127).save(folder / "grey.png")
    return folder


@pytest.mark.parametrize("name", [*TEXTS, "full.png", "palette.png", "small.tiff", "grey.png"])
def test_every_format_gives_the_true_shares(folder, name, monkeypatch):
    monkeypatch.setattr(masks, "MAX_SIDE", 500)
    first, second = ("1", "2") if name == "grey.png" else ("red", "green")
    Outline(folder / name).check()
    assert Outline(folder / name).classes() == {first, second}
    red = overlap(OUTER) - overlap(HOLE)
    for names, expected in (((first.upper(),), red), (None, red + overlap(OTHER)), (("x",), 0)):
        np.testing.assert_allclose(Outline(folder / name, names).shares(TILES), expected, atol=0.02)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "f4", "?"])
@pytest.mark.parametrize(
    "layout", [{}, {"tile": (48, 64), "compression": "zstd"}, {"rowsperstrip": 7}], ids=str
)
def test_a_tiff_mask_is_read_however_numpy_held_it(tmp_path, monkeypatch, dtype, layout):
    monkeypatch.setattr(masks, "MAX_SIDE", 50)
    values = np.random.default_rng(0).integers(3, size=(101, 149)).astype(dtype)
    tifffile.imwrite(path := tmp_path / "a.tif", values, **layout)
    assert np.array_equal(masks.read_mask(path).codes, values[::3, ::3])
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(SlideError, match="half-copied"):
        Outline(path).check()


@pytest.mark.parametrize("name", ["a.png", "a.tif", "planar.tif", "palette.tif"])
@pytest.mark.parametrize(
    "classes",
    [
        {"1": (1, 0, 0), "2": (2, 0, 0), "4": (4, 0, 0)},
        {"#c80000": (200, 0, 0), "#ff7f00": (255, 127, 0), "red": (250, 3, 0)},
    ],
)
def test_different_colours_stay_different_classes(tmp_path, name, classes):
    numbers = np.zeros((80, 100), np.uint8)
    numbers[:10], numbers[10:30], numbers[30:60] = 1, 2, 3
    palette = np.zeros((256, 3), np.uint8)
    palette[1:4] = list(classes.values())
    if name == "planar.tif":
        planes = palette[numbers].transpose(2, 0, 1)
        tifffile.imwrite(tmp_path / name, planes, photometric="rgb", planarconfig="separate")
    elif name == "palette.tif":
        tifffile.imwrite(tmp_path / name, numbers, colormap=palette.T.astype(np.uint16) * 257)
    else:
        Image.fromarray(palette[numbers]).save(tmp_path / name)
    assert Outline(tmp_path / name).classes() == classes.keys()
    areas = [Outline(tmp_path / name, (each,)).shares(TILES).sum() for each in classes]
    assert areas == pytest.approx([10, 20, 30], abs=0.1)


def test_blended_edges_are_no_classes(folder, tmp_path):
    Image.open(folder / "full.png").resize((333, 266), Image.BILINEAR).save(tmp_path / "a.png")
    assert Outline(tmp_path / "a.png").classes() == {"red", "green"}
    shares = Outline(tmp_path / "a.png", ("green",)).shares(TILES)
    np.testing.assert_allclose(shares, overlap(OTHER), atol=0.04)


def test_a_second_class_is_noticed_in_whichever_mask_it_is(tmp_path):
    for number, value in enumerate([0] * 6 + [1] * 6 + [2]):
        Image.new("L", (100, 80), value).save(tmp_path / f"{number:02}.png")
    slides, digests = (
        {p.stem for p in tmp_path.iterdir()},
        Digests(OutputFolder(tmp_path), tmp_path),
    )
    outlines = find_outlines(Regions(path=tmp_path), slides, digests)
    assert (outlines["00"].shares(TILES).max(), outlines["11"].shares(TILES).min()) == (0, 1)
    with pytest.raises(SlideError, match=r"12\.png: the regions are of 1, 2"):
        outlines["12"].shares(TILES)


@given(st.lists(st.tuples(st.integers(0, 900), st.integers(0, 700)), min_size=1, max_size=5))
def test_tiles_may_lie_anywhere(folder, corners):
    tiles = Tiles(coords := np.array(corners), 100, 100, None)
    expected = overlap(OUTER, coords) - overlap(HOLE, coords)
    shares = Outline(folder / "list.json", ("red",)).shares(tiles)
    np.testing.assert_allclose(shares, expected, atol=0.03)


@pytest.mark.parametrize(
    ("name", "origin", "moved"),
    [
        *((name, None, True) for name in ("list.json", "aperio.xml")),
        *((name, None, False) for name in ("asap.xml", "full.png")),
        ("list.json", "canvas", False),
        ("asap.xml", "scan", True),
    ],
)
def test_each_program_counts_from_its_own_origin(folder, name, origin, moved):
    tiles = Tiles(GRID, 100, 100, 0.5, (1000, 800), (50, 70))
    expected = overlap(np.add(OTHER, np.multiply((50, 70, 50, 70), moved)))
    shares = Outline(folder / name, ("green",), origin).shares(tiles)
    np.testing.assert_allclose(shares, expected, atol=0.02)


def test_ellipses_islands_and_overlaps(tmp_path):
    def area(text, name):
        (tmp_path / name).write_text(text)
        return Outline(tmp_path / name).shares(TILES).sum()

    ellipse = aperio(("a", ([(100, 100), (700, 500)], 'Type="2"')))
    assert area(ellipse, "a.xml") == pytest.approx(np.pi * 3 * 2, rel=0.01)
    boxes = [(0, 0, 700, 700), (100, 100, 600, 600), (200, 200, 400, 400)]
    nested = [(ring(*box), f'NegativeROA="{i % 2}"') for i, box in enumerate(boxes)]
    assert area(aperio(("a", *nested)), "a.xml") == pytest.approx(49 - 25 + 4, rel=0.01)
    filled = [feature("a", [ring(*HOLE)]), FEATURES[0]]
    assert area(json.dumps(filled), "a.json") == pytest.approx(20, rel=0.01)
    trimmed = asap(("a", (0, 0, 400, 400)), ("Exclusion", (200, 0, 1000, 800)))
    assert area(trimmed, "a.xml") == pytest.approx(8, rel=0.01)
    camelyon = asap(("Metastases", OUTER), ("Normal", HOLE))
    (tmp_path / "a.xml").write_text(camelyon)
    shares = Outline(tmp_path / "a.xml", ("metastases",)).shares(TILES)
    assert shares.sum() == pytest.approx(20 - 1.5, rel=0.01)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", "{"),
        ("a.json", '{"tumour": 1}'),
        ("a.json", '{"type": "Polygon", "coordinates": [[[0, NaN], [1, 1], [2, 0]]]}'),
        ("a.xml", "<Annotations>"),
        ("a.xml", "<svg/>"),
        ("a.png", "text"),
        ("a.png", ""),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(SlideError, match=name):
        Outline(tmp_path / name).check()


def test_regions_of_another_slide_are_refused(folder):
    for name, extent, cause in (
        ("list.json", (500, 400), "outside the slide"),
        ("full.png", (1000, 900), "not the shape"),
        ("full.png", None, "slide's size"),
    ):
        with pytest.raises(SlideError, match=cause):
            Outline(folder / name).shares(Tiles(GRID, 100, 100, 0.5, extent))


def test_a_key_holds_contents_and_names_and_no_path(folder, tmp_path):
    def key(*outline):
        return Recipe(Tiling(), None, 0, Outline(*outline) if outline else None).key("d", 0.5)

    (tmp_path / "copy.xml").write_text(TEXTS["asap.xml"])
    path = folder / "asap.xml"
    assert key(path) == key(tmp_path / "copy.xml")
    others = key(), key(path, ("red",)), key(path, None, "scan"), key(folder / "aperio.xml")
    assert len({key(path), *others}) == 5


@pytest.mark.parametrize("name", ["list.json", "full.png"])
def test_only_the_inside_is_tiled(folder, tmp_path, name):
    write_slide(tmp_path / "a.svs", np.full((800, 1000, 3), (200, 110, 170), np.uint8), 0.5)
    outline = Outline(folder / name, ("green",))
    with Slide(tmp_path / "a.svs") as slide:
        grid = survey(slide, 0.5, Tiling(size=100, min_tissue=0), outline=outline).tiles
        scattered = survey(slide, 0.5, Tiling(size=100, random=30), outline=outline).tiles
    assert grid.coords.tolist() == [[700, 600], [800, 600]]
    assert len(scattered.coords) == 30
    assert overlap(OTHER, scattered.coords).min() > 0.4


def test_a_real_aperio_file_has_the_area_that_it_states(real_data):
    outline = Outline(real_data / "tables" / "annotation.xml", ("CaP",))
    coords = np.mgrid[0:100_000:1000, 0:100_000:1000].reshape(2, -1).T
    area = outline.shares(Tiles(coords, 1000, 256, None)).sum() * 1000**2
    assert area == pytest.approx(29046449.6 + 641099844.1, rel=0.01)
