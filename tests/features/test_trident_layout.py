import os
from pathlib import PurePath

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import slide_cohort, write_study
from milbench.features import ready_made, store, tile_files
from milbench.pipeline.trident_layout import link_features, safe_name
from milbench.slides.tiling import Tiles
from milbench.storage import file_digest
from milbench.study.plan import make_plan

TILES = Tiles(np.array([(0, 0), (64, 0), (64, 64)]), 64, 64, 0.5, (256, 256))
BASE = "features/cohort/20x_64px_0px_overlap"


@pytest.fixture
def embedded(tmp_path):
    """Makes a plan whose store is filled, each slide's features with its number."""
    keys = slide_cohort(tmp_path, count=4, side=256)

    def plan_with(alias, width=8, lost=0, **dataset):
        keys["encoders"][0] |= {"alias": alias, "width": width}
        keys["datasets"]["cohort"] |= dataset
        plan = make_plan(write_study(tmp_path, **keys))
        output, (features,) = plan.study.output, plan.feature_sets
        features.encoder_key = features.encoder.value.key
        for name, source in features.slides.items():
            source.digest = file_digest(source.path)
            tile_files.write_tiles(output.tiles(source.tiles_key), TILES, "")
            plan.inventory.learn_digest(source, source.digest)
            kept = Tiles(**vars(TILES) | {"coords": TILES.coords[lost:]})
            rows = np.full((3 - lost, width), int(name[1]), np.float32)
            path = output.features(features.key(source))
            store.write_features(path, [rows], len(rows), kept, {"encoder": "tiny"})
        return plan

    return plan_with


@pytest.mark.parametrize("lost", [0, 1])
def test_the_layout_is_tridents_and_survives_a_move(tmp_path, embedded, lost):
    assert link_features(embedded("tiny", lost=lost)) == [tmp_path / "out" / BASE / "features_tiny"]
    base = (tmp_path / "out").rename(tmp_path / "moved") / BASE
    assert sorted(os.listdir(base / "features_tiny")) == [f"s{number}.h5" for number in range(4)]
    with (
        h5py.File(base / "features_tiny/s2.h5") as file,
        h5py.File(base / "patches/s2_patches.h5") as patches,
    ):
        assert np.array_equal(file["features"], np.full((3 - lost, 8), 2))
        for coords in (file["coords"], patches["coords"]):
            assert np.array_equal(coords, TILES.coords[lost:])
            expected = {"patch_size": 64, "patch_size_level0": 64, "overlap": 0}
            expected |= {"target_magnification": 20, "level0_magnification": 20}
            expected |= {"level0_width": 256, "level0_height": 256}
            assert {name: coords.attrs[name] for name in expected} == expected
    assert ready_made.inspect(base / "features_tiny/s2.h5").mpp == 0.5


def test_only_our_stale_links_are_removed(tmp_path, embedded):
    (old,) = link_features(embedded("old"))
    (folder,) = link_features(embedded("../new"))
    assert (old.exists(), folder) == (False, old.with_name("features_%2E.%2Fnew"))
    (folder / "s0.h5").unlink()
    (folder / "s0.h5").write_text("the user's")
    (folder / "theirs.h5").symlink_to(tmp_path / "labels.csv")
    link_features(embedded("../new", width=4))
    assert ready_made.inspect(folder / "s1.h5").width == 4
    link_features(embedded("third"))
    assert sorted(os.listdir(folder)) == ["s0.h5", "theirs.h5"]
    assert (folder / "s0.h5").read_text() == "the user's"


@given(st.sets(st.text("./%~\0\\aé🔬", max_size=4) | st.text("é/", min_size=100), min_size=2))
def test_any_names_are_safe_and_stay_apart(names):
    safe = {safe_name(name) for name in names}
    assert len(safe) == len(names)
    for name in safe:
        assert PurePath(name).parts == (name,)
        assert not name.startswith(".")
        assert not set(name) & set("\0\\~")
        assert len(name.encode()) <= 80


def test_usual_names_stay_as_they_are():
    assert safe_name(name := "TCGA-05-4244-01Z-00-DX1.d4ff32cd (2)") == name
