"""Hidden classes, decisions, patients' bags, and slides of several types."""

import json
import os

import cv2
import h5py
import numpy as np
import polars as pl
import pytest
import tifffile
from ruamel.yaml import YAML
from sklearn import metrics

import milbench
from helpers import REPOSITORY, TINY_ENCODER, feature_cohort, read_csv, slide_cohort, write_study
from milbench.analysis.predictions import each_run
from milbench.pipeline.sources import load_results
from milbench.pipeline.workers.embedder import SlideEmbedder
from milbench.slides.synthetic import paint_slide
from milbench.study.plan import make_plan

pytestmark = pytest.mark.usefixtures("without_ray")
OWN = {"labels": "labels.csv", "features": "features"}


def test_a_hidden_class_is_only_tested_and_each_rule_is_scored(tmp_path, capsys):
    feature_cohort(tmp_path, patients=24, classes=("rare", "a", "b"))
    feature_cohort(tmp_path / "more", patients=6, classes=("x",), seed=1)
    more = read_csv(tmp_path / "more" / "labels.csv")
    more.select("slide_id", patient_id="x" + pl.col("patient_id")).write_csv(tmp_path / "more.csv")
    datasets = {
        "cohort": OWN | {"hidden": "RARE"},
        "more": {"labels": "more.csv", "features": "more/features", "other_for": "cohort"},
    }
    models = [
        {"name": "abmil", "width": 16, "members": 4, "other": "both"},
        {"name": "mean", "other_from": "external", "other": "trained", "thresholds": True},
    ]
    keys = {"datasets": datasets, "models": models, "training": {"epochs": 12, "lr": 0.02}}
    keys |= {"splits": {"scheme": "holdout", "test": 0.4, "validation": 0.3}}
    keys |= {"analysis": {"metric": "balanced_accuracy_with_other"}}
    runs = milbench.run(write_study(tmp_path, **keys), quiet=True)

    labels, out = read_csv(tmp_path / "labels.csv"), tmp_path / "out"
    assert set(
        read_csv(out / "splits.csv").join(labels, "slide_id").filter(label="rare")["part"]
    ) == {"test"}
    for run, rule in zip(runs.rows(named=True), ("both", "trained"), strict=True):
        own = pl.read_parquet(out / "predictions.parquet").filter(run_id=run["run_id"])
        assert (own["prediction"] == "Other").to_list() == (own[f"doubt_{rule}"] > 1).to_list()
        expected = metrics.balanced_accuracy_score(own["label"], own["prediction"])
        assert run["balanced_accuracy_with_other"] == pytest.approx(expected)
        auc = metrics.roc_auc_score(own["label"] == "Other", own[f"doubt_{rule}"])
        assert run[f"other_auc_{rule}"] == pytest.approx(auc)
        assert auc > 0.85
    resampled = [
        run.scored.metric("balanced_accuracy_with_other")[0]
        for run in each_run(load_results([out]))
    ]
    assert resampled == runs["balanced_accuracy_with_other"].to_list()
    assert "AUC of detecting Other" in (out / "report.html").read_text()
    for model in ("mean", "abmil"):
        milbench.predict(out, tmp_path / "more" / "features" / "001.0.npy", model=model)
        assert ("were fitted on 001.0" in capsys.readouterr().out) == (model == "mean")

    more.with_columns(patient_id="X" + pl.col("patient_id"), label=pl.lit("a")).write_csv(
        tmp_path / "x.csv"
    )
    abroad = {"labels": "x.csv", "features": "more/features", "external_for": "cohort"}
    with pytest.raises(milbench.Refusal, match="shares patients with more"):
        milbench.check(write_study(tmp_path, **keys | {"datasets": datasets | {"abroad": abroad}}))

    models[0] |= {"other": "entropy", "calibration": "logistic", "keep_best": 2}
    again = milbench.run(write_study(tmp_path, **keys), quiet=True)
    assert again["started"].equals(runs["started"])
    assert again["log_loss"][0] != runs["log_loss"][0]


@pytest.mark.parametrize(
    ("dataset", "model", "message"),
    [
        ({}, {"calibration": "logistic"}, "`calibration` .* needs a validation part"),
        ({}, {"other": "variance"}, "at least two members"),
        ({}, {"combine": "median"}, "no effect without at least three members"),
        ({}, {"other_quantile": 0.5}, "no effect without a rule"),
        ({}, {"other": "top_score", "min_top_score": 0.3}, "never below 1/3"),
        ({}, {"other": "trained"}, "needs `other_from`"),
        ({}, {"select_top": 3}, "drawn regions are needed"),
        ({"hidden": ["c"]}, {}, "`hidden`.* needs a validation part"),
        ({"hidden": ["b", "c"]}, {}, "at least two classes"),
        ({"hidden": ["d"]}, {}, "'d' is not a class"),
        ({"label_map": {"a": "other", "b": "b", "c": "c"}, "hidden": ["c"]}, {}, "named Other"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, dataset, model, message):
    feature_cohort(tmp_path, classes="abc")
    study = write_study(tmp_path, datasets={"d": OWN | dataset}, models=[{"name": "mean"} | model])
    with pytest.raises(milbench.Refusal, match=message):
        milbench.check(study, quiet=True)


def test_a_patients_slides_form_one_bag(tmp_path):
    feature_cohort(tmp_path, slides_each=3)
    rng = np.random.default_rng(0)
    for path in (tmp_path / "features").glob("*.[12].npy"):  # only the first slide has the tumour
        np.save(path, rng.normal(size=(8, 12)))
    keys = {"datasets": {"cohort": OWN | {"bags": "patient"}}, "models": ["max"]}
    runs = milbench.run(
        write_study(tmp_path, **keys, training={"epochs": 20, "lr": 0.02}), quiet=True
    )
    assert runs.select("n_train", "n_test", "auc").rows() == [(6, 6, 1.0)] * 2
    stored = pl.read_parquet(tmp_path / "out" / "predictions.parquet").filter(
        run_id=runs["run_id"][0]
    )
    arguments = tmp_path / "out", tmp_path / "features"
    found = milbench.predict(*arguments, table=tmp_path / "labels.csv", split="fold-0", quiet=True)
    both = stored.join(found, "patient_id")
    assert len(both) == 6
    np.testing.assert_allclose(both["p_tumour"], both["p_tumour_right"], atol=1e-6)
    with pytest.raises(milbench.Refusal, match="pools each patient's slides"):
        milbench.predict(*arguments, quiet=True)


def test_a_patients_bag_holds_just_the_slides_that_the_splits_list(tmp_path):
    feature_cohort(tmp_path)
    listed = [f"a,{p:03}.{s},{'test' if p < 4 else 'train'}" for p in range(12) for s in (0, 1)]
    listed[1], listed[3] = "a,000.1,train", ""
    (tmp_path / "given.csv").write_text("\n".join(["split,slide_id,part", *listed]))
    datasets = {"all": OWN | {"bags": "patient"}, "few": {"of": "all", "max_train_per_class": 3}}
    splits = {"scheme": "file", "path": "given.csv", "leaks": "repair"}
    study = write_study(tmp_path, datasets=datasets, splits=splits)
    assert milbench.run(study, quiet=True).select("n_train", "n_test").rows() == [(8, 4), (6, 4)]
    for dataset in make_plan(study).datasets.values():
        assert {slide for bag in dataset.bags.values() for slide in bag} >= dataset.splits[
            "a"
        ].keys()
        assert (dataset.bags["P1"], dataset.splits["a"]["000.1"]) == (["001.0"], "test")
    assert (
        read_csv(tmp_path / "out" / "splits.csv").filter(dataset="few", part="train").height == 12
    )
    assert read_csv(tmp_path / "out" / "slides.csv")["features"].null_count() == 0

    (tmp_path / "one.csv").write_text("slide_id,patient_id\n001.0,P1")
    options = {"table": tmp_path / "one.csv", "dataset": "all", "quiet": True}
    found = milbench.predict(tmp_path / "out", tmp_path / "features", **options)
    stored = pl.read_parquet(tmp_path / "out" / "predictions.parquet").filter(patient_id="P1")
    assert found["patient_id", "p_tumour"].rows() == [("P1", pytest.approx(stored["p_tumour"][0]))]


def test_the_best_is_chosen_by_the_studys_metric_whatever_others_are_left_out(tmp_path):
    feature_cohort(tmp_path)
    models = ["max", {"name": "mean", "other": "top_score", "min_top_score": 0.6}]
    keys = {"augmentations": [{"name": "noise", "sigma": 100}, "none"], "models": models}
    keys |= {"analysis": {"metric": "balanced_accuracy_with_other"}}
    runs = milbench.run(write_study(tmp_path, **keys, training={"epochs": 20, "lr": 0.02}))
    means = (
        runs.filter(model="max")
        .group_by("augmentation")
        .agg(pl.mean("balanced_accuracy_with_other"))
    )
    assert means.sort("balanced_accuracy_with_other")["augmentation"].to_list() == ["noise", "none"]
    exported = milbench.export(tmp_path / "out", tmp_path / "model", model="max")
    assert set(exported["augmentation"]) == {"none"}


def test_files_that_swap_names_are_read_again_and_the_output_is_no_input(tmp_path):
    feature_cohort(tmp_path)
    first, second = (tmp_path / "features" / f"00{n}.0.npy" for n in (0, 1))
    for path in (first, second):
        np.save(path, np.load(path)[:2])
        os.utime(path, (1, 1))
    study = write_study(tmp_path, output="features/out")
    before = milbench.embed(study, quiet=True).sort("slide_id")["features"]
    spare = first.rename(tmp_path / "spare")
    second.rename(first)
    spare.rename(second)
    after = milbench.embed(study, quiet=True).sort("slide_id")["features"]
    assert (after[0], after[2]) == (before[2], before[0])
    assert make_plan(study).notices == []


def test_the_table_outranks_the_file_and_regions_restrict_tiling(tmp_path):
    keys = slide_cohort(tmp_path, count=4)
    table = read_csv(tmp_path / "labels.csv").with_columns(scale=pl.Series(["0,25", "", "NA", ""]))
    table.write_csv(tmp_path / "labels.csv")
    (tmp_path / "regions").mkdir()
    mask = np.zeros((96, 96, 3), np.uint8)
    mask[32:48, 32:56], mask[60:, :] = (0, 0, 255), (0, 255, 0)
    cv2.imwrite(tmp_path / "regions" / "s1.png", mask)
    regions = {"path": "regions", "restrict": True}
    keys["datasets"]["cohort"] |= {"columns": {"mpp": "scale"}, "regions": regions}
    with pytest.raises(milbench.Refusal, match="green, red"):
        milbench.check(write_study(tmp_path, **keys))
    regions["names"] = "Red"
    slides = milbench.embed(write_study(tmp_path, **keys), quiet=True)
    assert slides.select("slide_mpp", "mpp_from").rows()[:2] == [(0.25, "table"), (0.5, "file")]
    assert slides["tiles"][1] == 2 * 3
    assert slides["tiles"][0] < slides["tiles"][2] / 3


def test_a_corrupt_tile_costs_that_tile_wherever_it_is_read(tmp_path, monkeypatch):
    keys = slide_cohort(tmp_path, count=4, side=1536) | {
        "tiling": {"size": 256, "max_damaged": 0.1}
    }
    whole = milbench.embed(write_study(tmp_path, **keys), quiet=True)["features"][0]
    data = bytearray((path := tmp_path / "slides" / "s0.svs").read_bytes())
    with tifffile.TiffFile(path) as file:
        start = file.pages[0].dataoffsets[14] + 1500
    data[start : start + 600] = bytes(600)
    path.write_bytes(data)

    def remotely(self, *arguments):
        *rest, seat = arguments
        begin(self, *rest, type(seat)(seat.node, spread=map))

    begin, expected = SlideEmbedder.__init__, h5py.File(tmp_path / "out" / whole)
    kept = (expected["coords"][()] != (512, 512)).any(1)
    (left := tmp_path / "scratch" / "milbench-killed").mkdir(parents=True)
    left.with_suffix(".lock").touch()
    for output in ("own", "staged", "remote"):
        if output == "remote":
            monkeypatch.setattr(SlideEmbedder, "__init__", remotely)
        resources = {"staging": "scratch"} if output == "staged" else {}
        row = milbench.embed(write_study(tmp_path, **keys, output=output, resources=resources)).row(
            0, named=True
        )
        found = h5py.File(tmp_path / output / row["features"])
        assert (row["damaged"], found["damaged"][()].tolist()) == (1, [[512, 512]])
        assert np.array_equal(found["coords"], expected["coords"][kept])
        np.testing.assert_allclose(found["features"], expected["features"][kept], atol=1e-2)
    assert list((tmp_path / "scratch").iterdir()) == []
    stored = set((tmp_path / "own" / "store").glob("*/*.h5"))
    keys["tiling"] |= {"max_damaged": 0.01, "coarser_slides": "upsample"}
    for output in ("own", "out"):
        reasons = milbench.embed(write_study(tmp_path, **keys, output=output), quiet=True)["reason"]
        assert "damaged near" in reasons[0]
    assert set((tmp_path / "own" / "store").glob("*/*.h5")) == stored


def ubc_image(label, core, rng):
    """A square of tissue whose left half is tumour, tinted by its class. Cores are round."""
    side = 448 if core else 320
    image = paint_slide(2 * side, 0.25 if core else 0.5, False, rng)
    image = (
        cv2.resize(image, (side, side)) if core else image[side // 2 :, side // 2 :][:side, :side]
    )
    half = image[:, : side // 2]
    half[..., label] = half[..., label] * np.where(half[..., 1] < 225, 0.6, 1)
    return image[..., ::-1]


def test_the_ubc_ocean_study(tmp_path, monkeypatch):
    study = YAML(typ="safe").load(REPOSITORY / "configs" / "ubc_ocean.yaml")
    rng = np.random.default_rng(0)
    for name in ("images", "masks", "new"):
        (tmp_path / name).mkdir()
    rows = ["image_id,label,is_tma"]
    for number in range(20):
        label, core = number % 2, number % 5 == 0
        cv2.imwrite(tmp_path / "images" / f"{number}.png", ubc_image(label, core, rng))
        rows.append(f"{number},{['CC', 'HGSC'][label]},{'' if number > 14 else core}")
        if not core:
            mask = np.zeros((80, 80, 3), np.uint8)
            mask[:, :40, 2] = mask[:, 40:, 1] = 255
            cv2.imwrite(tmp_path / "masks" / f"{number}.png", mask)
    (tmp_path / "train.csv").write_text("\n".join(rows))
    (tmp_path / "tiny_encoder.py").write_text(TINY_ENCODER)
    study["datasets"]["ubc"].update(labels="train.csv", slides="images")
    study["datasets"]["ubc"]["regions"]["path"] = "masks"
    study |= {"output": "out", "encoders": ["tiny_encoder:Tiny"]}
    study["tiling"]["size"], study["training"]["epochs"] = 32, 2
    study["splits"].update(folds=2, repeats=1)
    (tmp_path / "study.yaml").write_text(json.dumps(study))

    runs = milbench.run(tmp_path / "study.yaml", quiet=True)
    assert runs.select("status", "reason").rows() == [("ok", None)] * 8 * 2
    slides = pl.read_csv(tmp_path / "out" / "slides.csv", schema_overrides={"type": pl.String})
    assert sorted(slides.filter(type="True", slide_mpp=0.25)["slide_id"]) == [0, 5, 10, 15]
    assert set(slides["mpp"]) == {0.5}
    assert slides.filter(type="True")["tiles"].max() <= (0.83 * 448 / 64) ** 2

    for name, core in (("core", True), ("section", False)):
        cv2.imwrite(tmp_path / "new" / f"{name}.png", ubc_image(0, core, rng))
    milbench.export(tmp_path / "out", tmp_path / "model", model="chowder-50", quiet=True)
    found = milbench.predict(tmp_path / "model", tmp_path / "new", best=65, trust_code=True)
    assert found["tiles"][0] <= slides.filter(type="True")["tiles"].max() < found["tiles"][1]
    assert found["other"].null_count() == 0


def test_one_file_under_two_patients_is_refused(tmp_path):
    feature_cohort(tmp_path, patients=4, slides_each=1)
    (tmp_path / "features" / "002.0.npy").write_bytes(
        (tmp_path / "features" / "000.0.npy").read_bytes()
    )
    with pytest.raises(milbench.Refusal, match=r"different parts of a split: 000\.0 = 002\.0"):
        milbench.run(write_study(tmp_path), quiet=True)


def test_a_cohort_that_cannot_train_is_refused_with_each_cause(tmp_path):
    feature_cohort(tmp_path, patients=4, slides_each=1)
    for name in ("000.0", "002.0"):
        (tmp_path / "features" / f"{name}.npy").write_bytes(b"")
    with pytest.raises(milbench.Refusal, match=r"(?s)no split trains on every class.*002\.0"):
        milbench.check(write_study(tmp_path))
