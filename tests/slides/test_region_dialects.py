"""HALO's files, QuPath's hierarchy, and files whose regions cannot be read."""

import json

import numpy as np
import pytest

from drawn import HOLE, OTHER, OUTER, TILES, aperio, feature, overlap, ring
from helpers import slide_cohort, write_study
from milbench.errors import Refusal, SlideError
from milbench.slides.regions import Outline
from milbench.storage import content_key
from milbench.study.plan import make_plan


def outline(folder, name, content, *names):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return Outline(folder / name, names or None)


def has_first_key(each):
    return each.identity == content_key(1, each.path, each.names and list(each.names), None)


def holding(parent, *children):
    return parent | {"properties": parent["properties"] | {"childObjects": children}}


@pytest.mark.parametrize("name", ["a.annotations", "a.xml"])
def test_halo_regions_have_their_true_shares(tmp_path, name):
    text = aperio(
        (
            "tumor",
            (ring(*OUTER), 'Type="Polygon" NegativeROA="0"'),
            ([HOLE[:2], HOLE[2:]], 'Type="Rectangle" NegativeROA="1"'),
            ([(0, 0), (90, 700)], 'Type="Ruler"'),
            ([(50, 50)], 'Type="Pin"'),
        ),
        ("stroma", ([OTHER[:2], OTHER[2:]], 'Type="Ellipse"')),
    ).replace("<Vertex ", "<V ")
    tumour = outline(tmp_path, name, text, "tumor")
    np.testing.assert_allclose(tumour.shares(TILES), overlap(OUTER) - overlap(HOLE), atol=0.02)
    assert Outline(tumour.path, ("stroma",)).shares(TILES).sum() == pytest.approx(np.pi / 2, 0.02)
    assert not has_first_key(tumour)


@pytest.mark.parametrize("whole_hierarchy", [False, True])
def test_nested_objects_count_at_any_depth(tmp_path, whole_hierarchy):
    cell = feature("", [ring(710, 610, 720, 620)]) | {"properties": {"objectType": "cell"}}
    stroma = holding(feature("stroma", [ring(*OUTER)]), feature("tumor", [ring(*HOLE)]))
    content = holding(
        feature("tissue", [ring(0, 0, 1000, 800)]),
        stroma,
        holding(feature("tumor", [ring(*OTHER)]), cell),
    )
    if whole_hierarchy:
        content = {"root": holding({"type": "Feature", "properties": {}}, content)}
    tumour = outline(tmp_path, "a.geojson", content, "tumor")
    assert tumour.classes() == {"tissue", "stroma", "tumor"}
    np.testing.assert_allclose(tumour.shares(TILES), overlap(HOLE) + overlap(OTHER), atol=0.02)
    assert not has_first_key(tumour)


def test_regions_that_were_read_rightly_keep_their_key(tmp_path):
    nested = holding(feature("tumor", [ring(*OUTER)]), feature("vessel", [ring(*HOLE)]))
    assert has_first_key(outline(tmp_path, "a.json", nested, "tumor"))
    drawn = aperio(("a", (ring(*OUTER), 'Type="0"'), ([(0, 0), (9, 9)], 'Type="4"')))
    assert has_first_key(outline(tmp_path, "a.xml", drawn))


LINE = feature("tumor") | {"geometry": {"type": "LineString", "coordinates": ring(*OUTER)[:4]}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", [LINE, feature("stroma", [ring(*OTHER)])]),
        ("a.xml", aperio(("tumor", ([(0, 0), (9, 9)], 'Type="Circle"')))),
        ("a.xml", '<Annotations><Shape><Point x="1" y="2"/></Shape></Annotations>'),
        ("a.xml", aperio(("tumor", (ring(*OUTER), ""))).replace("Vertices", "Nodes")),
    ],
)
def test_regions_that_go_unread_never_mean_no_tumour(tmp_path, name, content):
    with pytest.raises(SlideError, match=name):
        outline(tmp_path, name, content, "tumor").shares(TILES)


def test_a_file_in_which_nothing_was_drawn_means_no_tumour(tmp_path):
    for name, content in (("a.json", []), ("a.xml", aperio(("tumor",)))):
        assert not outline(tmp_path, name, content).shares(TILES).any()


def test_a_format_that_is_not_read_is_named(tmp_path):
    keys = slide_cohort(tmp_path, count=4, side=128)
    (drawn := tmp_path / "drawn").mkdir()
    for name in ("s0.svs.ndpa", "s1.qpdata", "s2.qpdata", "s3.md5"):
        (drawn / name).touch()

    def plan(**options):
        keys["datasets"]["cohort"]["regions"] = {"path": "drawn", **options}
        return make_plan(write_study(tmp_path, **keys))

    with pytest.raises(Refusal, match=r"s2\.qpdata is not read"):
        plan()
    outline(drawn, "s2.geojson", feature("tumor", [ring(0, 0, 99, 99)]))
    assert "s0.svs.ndpa, s1.qpdata is not read" in " ".join(plan().notices)
    with pytest.raises(Refusal, match=r"s1\.qpdata is not read"):
        plan(restrict=True)
