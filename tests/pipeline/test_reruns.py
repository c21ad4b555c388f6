"""Studies that are edited and run again, and reports of several."""

import shutil
from itertools import permutations
from unittest.mock import patch

import polars as pl
import pytest
from mlflow import MlflowClient

import milbench
from helpers import feature_cohort, in_process, read_csv, slide_cohort, write_study
from milbench.analysis.summary import Analysis
from milbench.pipeline.sources import load_results
from milbench.runtime.tracking import sqlite_uri

OWN = {"labels": "labels.csv", "features": "features"}


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """`b` and `c` train for longer than `a`, and `d` has other splits."""
    feature_cohort(folder := tmp_path_factory.mktemp("several"))
    datasets = {"cohort": OWN, "small": {"of": "cohort", "max_train_per_class": 2}}
    longer = {"training": {"epochs": 4, "lr": 0.01}}
    changes = {"a": {}, "b": longer | {"augmentations": ["noise"]}, "d": {"seed": 1}}
    changes["c"] = longer | {"augmentations": ["none", "noise"]}
    with in_process(), patch("milbench.pipeline.study_commands.publish"):  # no reports are needed
        for name, keys in changes.items():
            study = write_study(folder, name=name, output=name, datasets=datasets, **keys)
            milbench.run(study, quiet=True)
    return folder


def test_a_name_stands_for_one_method_in_whatever_order_studies_come(studies):
    for order in permutations("abc"):
        runs = load_results([studies / name for name in order]).runs.filter(dataset="cohort")
        arms = runs.group_by("model").agg(pl.col("augmentation").sort())["augmentation"]
        assert sorted(arms.to_list()) == [["noise"] * 2 + ["none"] * 2, ["none"] * 2]
    comparisons = Analysis(load_results([studies / "a", studies / "b"])).comparisons
    assert comparisons.filter(pl.col("model") == pl.col("baseline_model")).is_empty()


def test_a_subset_stays_with_its_own_cohort(studies):
    datasets = load_results([studies / name for name in "dab"]).datasets
    assert dict(datasets["dataset", "subset_of"].rows()) == {
        "cohort": None,
        "small": "cohort",
        "cohort (a)": None,
        "small (a)": "cohort (a)",
    }


def test_a_finished_run_outranks_its_unfinished_copy(studies, tmp_path):
    early = shutil.copytree(studies / "a", tmp_path / "early")
    shutil.rmtree(min((early / "store" / "runs").iterdir()))
    assert load_results([early, studies / "a"]).runs["status"].to_list() == ["ok"] * 4


def test_nothing_describes_an_earlier_form_of_the_study(tmp_path, without_ray):
    keys, out = slide_cohort(tmp_path, count=4), tmp_path / "out"
    wider = keys | {"encoders": [keys["encoders"][0] | {"width": 9}]}
    milbench.run(write_study(tmp_path, **keys, name="first"), quiet=True)
    expected = read_csv(out / "slides.csv")["features"].to_list()
    milbench.embed(write_study(tmp_path, **wider, name="first"), quiet=True)
    milbench.run(write_study(tmp_path, **keys, name="first"), quiet=True)
    assert read_csv(out / "slides.csv")["features"].to_list() == expected
    links = sorted(out.glob("features/*/*/features_tiny/*"))
    assert [link.resolve() for link in links] == [out / each for each in expected]

    milbench.run(write_study(tmp_path, **keys, name="second"), quiet=True)
    client = MlflowClient(sqlite_uri(out / "mlflow.db"))
    found = {
        e.name: len(client.search_runs([e.experiment_id])) for e in client.search_experiments()
    }
    assert (found["first"], found["second"]) == (4, 4)
