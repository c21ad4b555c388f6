"""Keys outlive the code. If one of these changes, users have to compute their studies again."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

import milbench
from helpers import slide_cohort, write_study
from milbench import first_release
from milbench.augment import Augmentation
from milbench.components import Component, built_in
from milbench.errors import Problems
from milbench.features.encoder import Encoder
from milbench.models import Model
from milbench.models.mean import MeanPool
from milbench.options import Option
from milbench.slides import tiling
from milbench.slides.tiling import Recipe, Tiles, Tiling
from milbench.storage import content_key
from milbench.study.loading import load_study
from milbench.training import settings

PINNED = json.loads(Path(__file__).with_name("keys.json").read_text())  # by the first release
TILES = Tiles(np.array([[0, 0], [512, 0]]), 512, 256, 0.5, (2000, 1000))


def test_built_ins_have_the_keys_of_the_first_release(tmp_path):
    entries = {
        section: [{"name": n, "steps": ["noise"]} if n == "chain" else n for n in keys]
        for section, keys in PINNED.items()
    }
    study = load_study(write_study(tmp_path, training={"epochs": 20}, **entries), Problems())
    for section, keys in PINNED.items():
        assert {entry.label: entry.key for entry in getattr(study, section)} == keys


def test_tiles_have_their_keys():
    assert Recipe(Tiling(), None, 0).key("digest", 0.25, version=1) == "892b56efa6337f605e564a20"
    assert content_key("digest", TILES) == "5f7ef1635f87454e4396748b"


@pytest.mark.parametrize(
    "change",
    [
        {"coords": TILES.coords[::-1]},
        {"footprint": 256},
        {"size": 224},
        {"colour_profile": True},
        {"corrections": "any"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_pixels_have_another_key(change):
    assert content_key(replace(TILES, **change)) != content_key(TILES)


def test_no_two_built_ins_share_a_name():
    names = [name for base in (Model, Augmentation, Encoder) for name in built_in(base)]
    assert len(names) == len(set(names))
    assert first_release.LABELS.keys() <= set(names)


def test_a_built_in_may_move_and_gain_options(monkeypatch):
    class Moved(Model):
        name = "mean"

        def __init__(self, *, quiet: int = 0, loud: Annotated[int, Option(before=0)] = 5): ...

    Moved.__module__ = Moved.__init__.__module__ = "milbench.training.settings"
    monkeypatch.setattr(settings, "Moved", Moved, raising=False)
    key = content_key(Component.of(MeanPool))
    assert content_key(Component.of(Moved, quiet=0, loud=0)) == key
    assert content_key(Component.of(Moved, quiet=1, loud=0)) != key
    assert content_key(Component.of(Moved, quiet=0, loud=5)) != key


def test_settings_may_gain_options():
    @dataclass(frozen=True, kw_only=True)
    class Training(settings.Training):
        warm_up: int = 0

    assert content_key(Training()) == content_key(settings.Training())
    assert content_key(Training(warm_up=1)) != content_key(settings.Training())


def test_a_better_tissue_detector_embeds_only_the_slides_whose_tiles_changed(
    tmp_path, without_ray, monkeypatch
):
    study = write_study(tmp_path, **slide_cohort(tmp_path, count=4, side=384))
    before = milbench.embed(study, quiet=True)

    def better(slide, *arguments):
        found = tiling.survey(slide, *arguments)
        kept = found.tiles.coords[slide.path.stem == "s2" :]
        return replace(found, tiles=replace(found.tiles, coords=kept))

    monkeypatch.setattr(tiling, "VERSION", tiling.VERSION + 1)
    monkeypatch.setattr("milbench.pipeline.workers.tiler.survey", better)
    after = milbench.embed(study, quiet=True)
    assert (after["features"] != before["features"]).to_list() == [False, False, True, False]
    assert len(list(tmp_path.glob("out/store/features/*.h5"))) == 5
