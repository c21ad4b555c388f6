import polars as pl
import pytest

import milbench
from helpers import feature_cohort, read_csv, write_study
from milbench.study.plan import make_plan


@pytest.fixture
def datasets(tmp_path):
    for name in ("a", "b"):
        feature_cohort(tmp_path / name, patients=18, classes=("x", "y", "z"), seed=ord(name))
        labels = read_csv(tmp_path / name / "labels.csv")
        labels.with_columns(Scanner=pl.Series(["Old", "new"] * 18)).write_csv(
            tmp_path / name / "labels.csv"
        )
    own = {name: {"labels": f"{name}/labels.csv", "features": f"{name}/features"} for name in "ab"}
    return lambda **variants: make_plan(write_study(tmp_path, datasets=own | variants)).datasets


def slides(dataset, part):
    return [
        {slide for slide, own in parts.items() if own == part} for parts in dataset.splits.values()
    ]


def test_a_union_has_every_slide_and_keeps_each_patient_on_one_side(datasets):
    union = datasets(both={"of": ["a", "b"]})["both"]
    assert (len(union.sources), union.cohort.slides["patient_id"].n_unique()) == (72, 18)
    assert union.sources["b/000.0"].path.parts[-3] == "b"
    for tested in slides(union, "test"):
        assert {name[2:] for name in tested if name[0] == "a"} == {
            name[2:] for name in tested if name[0] == "b"
        }


def test_smaller_training_parts_are_nested_and_keep_the_test_parts(datasets):
    found = datasets(
        T4={"of": "a", "max_train_per_class": 4}, T2={"of": "a", "max_train_per_class": 2}
    )
    assert slides(found["a"], "test") == slides(found["T4"], "test") == slides(found["T2"], "test")
    for whole, four, two in zip(
        *(slides(found[n], "train") for n in ("a", "T4", "T2")), strict=True
    ):
        assert two < four < whole
        assert sorted(int(name[:3]) % 3 for name in two) == [0, 0, 1, 1, 2, 2]


def test_a_filter_keeps_the_parents_parts_and_the_classes_that_are_left(datasets):
    found = datasets(old={"of": "a", "where": {"scanner": "old", "label": ["x", "z"]}})
    old = found["old"]
    assert (old.cohort.classes, old.cohort.positive, len(old.sources)) == (["x", "z"], 1, 12)
    assert slides(old, "test") == [
        tested & old.sources.keys() for tested in slides(found["a"], "test")
    ]
    assert old.cohort.named().filter(slide_id="002.0")["label"].item() == "z"
    with pytest.raises(milbench.Refusal, match="Did you mean 'Old'"):
        datasets(old={"of": "a", "where": {"scanner": "olde"}})
