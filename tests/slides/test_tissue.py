import cv2
import numpy as np
import pytest
from PIL import Image

from milbench.slides.reader import Slide
from milbench.slides.synthetic import write_slide
from milbench.slides.tiling import Tiling, find_tissue, survey
from milbench.slides.tissue import is_dark_field, tissue_mask

GLASS, BLACK = (243, 242, 244), (0, 0, 0)
STAINS = {
    "eosin": (225, 140, 180),
    "pale": (232, 212, 232),
    "lymphocytes": (62, 30, 95),
    "blood": (200, 45, 65),
    "DAB": (120, 75, 40),
    "dense DAB": (55, 35, 25),
    "counterstain": (150, 165, 205),
    "faint counterstain": (216, 217, 227),
    "trichrome": (60, 110, 190),
}
INKS = {"green": (20, 150, 120), "blue": (25, 60, 180), "black": (25, 24, 42), "red": (225, 40, 60)}


def section(colour, glass=GLASS):
    """An overview at 8 µm/px, and where its grainy tissue is: a block and some crumbs."""
    where = np.zeros((300, 400), bool)
    where[60:240, 40:200] = True
    for y in range(20, 280, 30):
        where[y : y + 12, 230:242] = True
    grain = np.random.default_rng(0).normal(0, 7, (300, 400, 1))
    return np.where(where[..., None], (colour + grain).clip(4, 254), glass).astype(np.uint8), where


def kept(image, mpp=8):
    return find_tissue(image, mpp, Tiling())[0] > 0


def mosaic(real_data, kind):
    """A hundred real tiles, at about 8 µm/px."""
    paths = sorted((real_data / "tiles" / kind).iterdir())[:100]
    tiles = [np.asarray(Image.open(path).resize((9, 9), Image.Resampling.BOX)) for path in paths]
    return np.vstack([np.hstack(tiles[start : start + 10]) for start in range(0, 100, 10)])


def through(image, colour):
    """As a filter that gives glass that colour would show it."""
    return (image * np.divide(colour, GLASS)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("stain", "glass"),
    [*((stain, GLASS) for stain in STAINS), *((s, BLACK) for s in STAINS if "faint" not in s)],
)
def test_every_stain_and_every_crumb_is_kept(stain, glass):
    image, where = section(STAINS[stain], glass)
    assert kept(image)[:, :220][where[:, :220]].mean() > 0.97
    assert kept(image)[:, 220:][where[:, 220:]].mean() > (0.65 if "faint" in stain else 0.95)
    assert kept(image)[~where].mean() < 0.02
    assert not is_dark_field(image)


@pytest.mark.parametrize("stain", ["eosin", "DAB", "counterstain"])
@pytest.mark.parametrize("ink", INKS)
def test_ink_is_dropped_beside_any_stain(ink, stain):
    image, where = section(STAINS[stain])
    stroke = cv2.ellipse(np.zeros(where.shape), (280, 150), (70, 120), 0, -80, 80, 1, 24)
    cover = cv2.GaussianBlur(stroke, (0, 0), 2)[..., None]
    image = (image * (1 - cover) + cover * INKS[ink]).astype(np.uint8)
    assert tissue_mask(image)[stroke > 0].mean() > 0.9
    assert kept(image)[stroke > 0].mean() < 0.02
    assert kept(image)[where].mean() > 0.98


@pytest.mark.parametrize("ink", ["green", "blue", "black"])
def test_a_dot_on_the_tissue_is_dropped(ink):
    image, where = section(STAINS["eosin"])
    dot = cv2.circle(np.zeros(where.shape), (120, 150), 25, 1, cv2.FILLED) > 0
    image[dot] = image[dot] * (np.array(INKS[ink]) / 255)
    assert kept(image)[dot].mean() < 0.02
    assert kept(image)[where & ~dot].mean() > 0.95


def test_a_lake_of_blood_within_tissue_is_no_red_ink():
    image, where = section(STAINS["eosin"])
    cv2.circle(image, (120, 150), 40, INKS["red"], cv2.FILLED)
    assert kept(image)[where].all()


def test_ink_is_tiled_only_on_request(tmp_path):
    image = np.full((512, 1024, 3), GLASS, np.uint8)
    image[:256, :256], image[256:, 768:] = STAINS["eosin"], INKS["green"]
    write_slide(tmp_path / "a.svs", image, 0.5)
    with Slide(tmp_path / "a.svs") as slide:
        assert survey(slide, 0.5, Tiling()).tiles.coords.tolist() == [[0, 0]]
        everything = survey(slide, 0.5, Tiling(artefacts="keep")).tiles
    assert everything.coords.tolist() == [[0, 0], [768, 256]]


@pytest.mark.parametrize("mpp", [8, 25])
@pytest.mark.parametrize(("name", "limit"), [("pen_green", 0.05), ("coverslip_edge", 0.1)])
def test_real_ink_and_edges_are_dropped(real_data, name, limit, mpp):
    image = np.asarray(Image.open(real_data / "artefacts" / f"{name}.png"))
    marked = np.asarray(Image.open(real_data / "artefacts" / f"{name}_mask.png")) > 0
    red, green, _ = np.moveaxis(image.astype(int), 2, 0)
    assert kept(image, mpp)[marked].mean() < limit
    assert kept(image, mpp)[~marked & (red - green > 25)].mean() > 0.98


@pytest.mark.parametrize("kind", ["lympho", "debris", "tumor", "stroma", "mucosa", "adipose"])
def test_real_tissue_is_kept(real_data, kind):
    image = np.pad(mosaic(real_data, kind), ((40, 40), (40, 40), (0, 0)), constant_values=243)
    found = kept(image)
    assert found[40:-40, 40:-40].mean() > 0.97
    assert found.sum() < 1.05 * 90**2
    assert kept(image[40:-40, 40:-40]).mean() > 0.97


TINTS = [(245, 225, 235), (240, 200, 220), (222, 210, 240), (195, 175, 225), (200, 190, 150)]
TINTS += [(170, 160, 110), (215, 235, 220), (175, 175, 175)]


@pytest.mark.parametrize("tint", TINTS, ids=str)
@pytest.mark.parametrize("stain", ["eosin", "pale", "DAB", "lymphocytes"])
def test_tinted_glass_is_glass(tint, stain):
    image, where = section(STAINS[stain])
    noise = np.random.default_rng(1).normal(0, 1, image.shape)
    tinted = through(image + noise, tint)
    framed = np.pad(tinted, ((90, 90), (90, 90), (0, 0)), constant_values=254)
    for found in (kept(tinted), kept(framed)[90:-90, 90:-90]):
        assert found[where].mean() > 0.95
        assert found[~where].mean() < 0.02
    assert not kept(tinted[:, 260:]).any()


def test_a_tint_may_be_uneven_and_glass_may_be_scarce():
    image, where = section(STAINS["eosin"])
    uneven = through(image, np.linspace(GLASS, (235, 200, 222), 400))
    assert (kept(uneven) == where).mean() > 0.98
    crowded = through(image, TINTS[1])[60:240, 40:212]
    assert kept(crowded)[:, :160].all()
    assert not kept(crowded)[:, 162:].any()


@pytest.mark.parametrize("glass", [GLASS, (253, 253, 253)])
def test_a_pool_of_colloid_is_not_taken_for_tinted_glass(glass):
    image, where = section(STAINS["eosin"], glass)
    image[80:220, 60:180] = (240, 205, 225)
    assert kept(image)[where].mean() > 0.99


@pytest.mark.parametrize("mottle", [0.02, 0.25])
@pytest.mark.parametrize("pen", [(225, 40, 60), (235, 85, 120), (230, 70, 40), (215, 50, 140)])
def test_red_pen_goes_and_the_blood_that_it_touches_stays(pen, mottle):
    image, where = section(STAINS["blood"])
    path = np.array([(204, 230), (260, 296), (330, 250), (370, 140), (310, 30)])
    stroke = cv2.polylines(np.zeros(where.shape), [path], False, 1, 26)
    where &= stroke == 0
    uneven = np.random.default_rng(0).normal(1, mottle, where.shape)
    density = (cv2.GaussianBlur(stroke, (0, 0), 2) * uneven)[..., None]
    image = (image * np.divide(pen, GLASS) ** density).clip(0, 255).astype(np.uint8)
    assert kept(image)[:, 250:][stroke[:, 250:] > 0].mean() < 0.03
    assert kept(image)[:220][where[:220]].mean() > 0.98


def test_a_real_stroke_is_dropped_when_recoloured_red(real_data):
    image = np.array(Image.open(real_data / "artefacts" / "pen_green.png"))
    marked = np.array(Image.open(real_data / "artefacts" / "pen_green_mask.png")) > 0
    wide = cv2.dilate(marked.view(np.uint8), np.ones((5, 5))) > 0
    image[wide] = image[wide][:, [1, 0, 0]]
    marked[:110] = False  # there it lies on tissue
    assert kept(image)[marked].mean() < 0.05


SPECIAL = {
    "aniline blue": (60, 110, 190),
    "dense blue": (40, 70, 160),
    "light green": (60, 150, 125),
    "Alcian blue": (70, 165, 205),
}


@pytest.mark.parametrize("stain", SPECIAL)
@pytest.mark.parametrize("counterstain", [(225, 140, 180), (180, 50, 70), (235, 200, 215)], ids=str)
def test_solid_blue_and_green_tissue_is_kept_and_ink_beside_it_is_not(stain, counterstain):
    image, where = section(counterstain)
    solid = section(SPECIAL[stain])[0]
    for part in (np.s_[100:140, 80:130], np.s_[200:240, 160:200], np.s_[:, 230:242]):
        image[part] = solid[part]
    image[40:260, 320:345] = INKS["green"]
    assert kept(image)[where].mean() > 0.99
    assert not kept(image)[:, 300:].any()


@pytest.mark.parametrize("stain", SPECIAL)
def test_real_stroma_is_kept_when_recoloured_blue_or_green(real_data, stain):
    image = np.full((260, 360, 3), GLASS, np.uint8)
    image[40:220, 40:220] = np.tile(mosaic(real_data, "tumor"), (2, 2, 1))
    density = np.log(255 / mosaic(real_data, "stroma")[:60, :60, 1:2].clip(1))
    collagen = 243 * np.divide(SPECIAL[stain], 243) ** (density / np.median(density))
    for part in (np.s_[90:150, 90:150], np.s_[90:150, 270:330]):
        image[part] = collagen
    found = kept(image)
    assert min(found[90:150, 90:150].mean(), found[90:150, 270:330].mean()) > 0.97


def test_a_smooth_pool_of_blue_mucin_is_kept():
    image, where = section(STAINS["eosin"])
    cv2.circle(image, (120, 150), 30, SPECIAL["Alcian blue"], cv2.FILLED)
    assert kept(image)[where].all()


@pytest.mark.parametrize("cell", [60, 120])
def test_fat_is_tiled_unless_it_is_dropped_and_dust_is_not(tmp_path, cell):
    rng, image = np.random.default_rng(0), np.full((1280, 2560, 3), GLASS, np.uint8)
    cells = cv2.Subdiv2D((-999, -999, 9999, 9999))
    for corner in np.ndindex(2 * (1280 // (2 * cell) + 2,)):
        cells.insert(((corner + rng.uniform(-0.3, 0.3, 2)) * 2 * cell).tolist())
    walls = [each.astype(np.int32) for each in cells.getVoronoiFacetList([])[0]]
    cv2.polylines(image, walls, True, (220, 175, 205), 3)
    image[:, 1280:] = GLASS
    for x, y in rng.integers((1600, 0), (2560, 1280), (60, 2)).tolist():
        cv2.circle(image, (x, y), 6, (120, 120, 120), cv2.FILLED)
    write_slide(tmp_path / "a.svs", image, 0.5)
    with Slide(tmp_path / "a.svs") as slide:
        across = survey(slide, 0.5, Tiling()).tiles.coords[:, 0]
        assert len(survey(slide, 0.5, Tiling(fat="drop")).tiles.coords) == 0
    assert (across < 1280).sum() >= 20
    assert across.max() < 1280
