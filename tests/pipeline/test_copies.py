"""Synthetic studies in which one slide has two names, and what their reports say."""

import shutil
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
import tifffile

import milbench
from helpers import feature_cohort, read_csv, slide_cohort, write_study
from milbench.features import copies
from milbench.pipeline.file_checks import refuse_equal_bags_across_parts
from milbench.study.plan import make_plan

pytestmark = pytest.mark.usefixtures("without_ray")
SPLITS = {"folds": 2, "repeats": 6}
SAVED_AGAIN = {
    "float64": lambda bag: bag.astype(np.float64),
    "float16, in reverse": lambda bag: bag[::-1].astype(np.float16),
    "two decimals": lambda bag: bag.round(2),
}


@pytest.mark.parametrize("tiles", [1, 30])
@pytest.mark.parametrize("way", SAVED_AGAIN)
def test_a_bag_that_is_saved_twice_is_refused(tmp_path, way, tiles):
    feature_cohort(tmp_path, slides_each=1)
    bag = np.random.default_rng(1).normal(size=(tiles, 12)).astype(np.float32)
    np.save(tmp_path / "features" / "000.0.npy", bag)
    np.save(tmp_path / "features" / "002.0.npy", SAVED_AGAIN[way](bag))
    study = write_study(tmp_path, splits=SPLITS)
    for command in (milbench.run, milbench.check):
        with pytest.raises(milbench.Refusal, match=r"same features .*: 000\.0 = 002\.0\. Remove"):
            command(study)


def test_an_external_set_may_not_hold_a_training_slide_under_another_id(tmp_path):
    own = feature_cohort(tmp_path)
    (tmp_path / "abroad").mkdir()
    np.save(tmp_path / "abroad/e1.npy", np.load(tmp_path / "features/004.1.npy")[::-1])
    np.save(tmp_path / "abroad/e2.npy", np.ones((5, 12)))
    (tmp_path / "e.csv").write_text("slide_id,patient_id,label\ne1,E1,normal\ne2,E2,tumour\n")
    abroad = {"labels": "e.csv", "features": "abroad", "external_for": "cohort"}
    with pytest.raises(milbench.Refusal, match=r"dataset abroad: .*: 004\.1 = e1\. Remove"):
        milbench.run(write_study(tmp_path, datasets={"cohort": own, "abroad": abroad}))


def test_a_slide_that_is_saved_twice_is_embedded_but_not_trained_on(tmp_path):
    study = write_study(tmp_path, splits=SPLITS, **slide_cohort(tmp_path, count=6, side=384))
    shutil.copy(tmp_path / "slides/s0.svs", tmp_path / "slides/s2.svs")
    tifffile.tiffcomment(tmp_path / "slides/s2.svs", "Aperio Image Library\nrenamed|MPP = 0.5")
    assert set(milbench.embed(study, quiet=True)["status"]) == {"ok"}
    with pytest.raises(milbench.Refusal, match=r"same features .*: s0 = s2\. Remove"):
        milbench.run(study, quiet=True)


def test_bags_that_all_look_alike_are_no_copies_and_are_read_once(tmp_path):
    feature_cohort(tmp_path, slides_each=1)
    rng = np.random.default_rng(0)
    layouts = rng.normal(size=(2, 30, 12))
    for n in range(12):
        np.save(tmp_path / f"features/{n:03}.0.npy", rng.normal(layouts[n % 2], 0.02))
    labels = read_csv(tmp_path / "labels.csv").with_columns(
        pl.col("label").replace({"normal": "wild type", "tumour": "mutant"}),
        organ=pl.lit("lung"),
        hospital=pl.col("label").replace({"normal": "North", "tumour": "South"}),
    )
    labels.write_csv(tmp_path / "labels.csv")
    own = {"labels": "labels.csv", "features": "features", "columns": {"site": "organ"}}
    study = write_study(tmp_path, datasets={"cohort": own})
    with patch.object(copies, "tile_distances", wraps=copies.tile_distances) as compare:
        assert set(milbench.run(study, quiet=True)["positive_class"]) == {"mutant"}
        assert compare.called
    with patch.object(copies, "store", None):
        refuse_equal_bags_across_parts(make_plan(study))

    assert set(read_csv(tmp_path / "out/summary.csv")["positive_class"]) == {"mutant"}
    report = (tmp_path / "out/report.html").read_text()
    assert "ensitivity (positive: mutant)" in report
    assert "SITE PREDICTS THE LABEL" in report
