import polars as pl
import pytest

import milbench
from helpers import feature_cohort, read_csv, write_study
from milbench.study.plan import make_plan


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (None, None)),
        ({"training": {"lr": 0.01}}, (None, 0.01)),
        ({"training": {"epochs": 3}}, (3, 2e-4)),
        ({"training": {"schedule": "cosine"}}, (20, 2e-4)),
        ({"splits": {"validation": 0}}, (20, 2e-4)),
        ({"splits": {"validation": 0.2}}, (20, 2e-4)),
    ],
    ids=str,
)
def test_stated_settings_are_obeyed(tmp_path, keys, expected):
    datasets = {"all": feature_cohort(tmp_path), "few": {"of": "all", "max_train_per_class": 4}}
    plan = make_plan(write_study(tmp_path, **{"training": {}, "datasets": datasets} | keys))
    found = [each.model.value.training for each in plan.configurations]
    assert [(each.epochs, each.lr) for each in found] == [expected] * 2


def test_the_default_study_learns_and_ignores_the_test_labels(tmp_path, without_ray):
    feature_cohort(tmp_path, patients=20)
    labels = read_csv(tmp_path / "labels.csv")
    is_tested = pl.col("slide_id") >= "014"
    part = pl.when(is_tested).then(pl.lit("test")).otherwise(pl.lit("train"))
    labels.select("slide_id", split=0, part=part).write_csv(tmp_path / "parts.csv")
    keys = {"training": {}, "splits": {"scheme": "file", "path": "parts.csv"}}
    keys["models"] = ["mean", "probe"]
    assert milbench.run(write_study(tmp_path, **keys), quiet=True)["auc"].min() > 0.9
    assert set(pl.read_csv(tmp_path / "out/comparisons.csv")["baseline_model"]) == {"probe"}
    before = pl.read_parquet(tmp_path / "out/predictions.parquet")
    new = milbench.predict(
        tmp_path / "out", tmp_path / "features/019.1.npy", model="mean", into=tmp_path / "new"
    )
    assert new["p_tumour"][0] == pytest.approx(before.filter(slide_id="019.1")["p_tumour"][0])

    other = pl.col("label").replace({"normal": "tumour", "tumour": "normal"})
    labels.with_columns(label=pl.when(is_tested).then(other).otherwise("label")).write_csv(
        tmp_path / "labels.csv"
    )
    assert milbench.run(write_study(tmp_path, **keys, output="b"), quiet=True)["auc"].max() < 0.1
    assert pl.read_parquet(tmp_path / "b/predictions.parquet")["p_tumour"].equals(
        before["p_tumour"]
    )
