"""Whole studies on ready-made features, through a real Ray and MLflow."""

import shutil
import sys

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score

import milbench
from helpers import (
    REPOSITORY,
    cli,
    feature_cohort,
    free_port,
    probabilities,
    read_csv,
    serving,
    write_study,
)
from milbench.analysis.predictions import wrong_slides
from milbench.pipeline.sources import load_results
from milbench.runtime.cluster import Cluster
from milbench.runtime.tracking import MlflowClient, sqlite_uri

STUDY = {
    "name": "planted <b>",
    "models": [{"name": "abmil", "width": 16, "dropout": 0.1}, {"name": "max", "pool": "instance"}],
    "augmentations": ["none", {"name": "inter_mixup", "pairs": "any"}],
    "splits": {"folds": 2, "validation": 0.25},
    "training": {"epochs": 8, "lr": 0.01, "seeds": 2},
}
FAULTY = """
import torch
from milbench.models.mean import MeanPool

class Faulty(MeanPool):
    def __init__(self, features, classes, *, fault: str):
        super().__init__(features, classes)
        self.fault = fault

    def forward(self, bag):
        if self.fault == "crash":
            raise torch.AcceleratorError("after which this process is of no use")
        if self.fault == "raise":
            raise ValueError("a <planted> fault")
        return super().forward(bag._replace(features=bag.features * float("nan")))
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "odd #%20 name"
    feature_cohort(folder, patients=16)
    milbench.run(write_study(folder, **STUDY), workers=2, quiet=True)
    return folder


@pytest.fixture
def moved(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr(Cluster, "start", lambda _: pytest.fail("Ray was started"))


def tracked(folder):
    """MLflow's parent runs and child runs."""
    client = MlflowClient(sqlite_uri(folder / "out" / "mlflow.db"))
    runs = client.search_runs([client.get_experiment_by_name(STUDY["name"]).experiment_id])
    children = [run for run in runs if "mlflow.parentRunId" in run.data.tags]
    return [run for run in runs if run not in children and run.data.params], children


def test_the_tables_agree_with_each_other_and_the_signal_is_learned(finished):
    out = finished / "out"
    runs, predictions = (pl.read_parquet(out / f"{n}.parquet") for n in ("results", "predictions"))
    splits = read_csv(out / "splits.csv")
    assert runs["status"].to_list() == ["ok"] * 16
    for run in runs.rows(named=True):
        own = predictions.filter(run_id=run["run_id"])
        assert set(own["slide_id"]) == set(
            splits.filter(split=run["split"], part="test")["slide_id"]
        )
        assert run["auc"] == pytest.approx(roc_auc_score(own["label"] == "tumour", own["p_tumour"]))
        assert run["accuracy"] == (own["label"] == own["prediction"]).mean()
    assert pl.read_csv(out / "summary.csv").filter(metric="auc", model="abmil")["mean"].min() > 0.9
    assert "planted &lt;b&gt;" in (out / "report.html").read_text()
    assert {path.name for path in finished.iterdir()} == {
        "out",
        "features",
        "labels.csv",
        "study.yaml",
    }


def test_mlflow_has_a_parent_per_configuration_and_a_child_per_run(finished):
    parents, children = tracked(finished)
    runs = pl.read_parquet(finished / "out" / "results.parquet")
    assert {c.data.params["run_id"]: c.data.metrics["auc"] for c in children} == dict(
        runs.select("run_id", "auc").rows()
    )
    assert len(parents) == 4
    for parent in parents:
        own = [c for c in children if c.data.tags["mlflow.parentRunId"] == parent.info.run_id]
        assert parent.data.metrics["auc_mean"] == pytest.approx(
            sum(c.data.metrics["auc"] for c in own) / 4
        )


def test_a_second_run_computes_nothing_even_after_a_move(finished, moved, no_ray):
    again = milbench.run(moved / "study.yaml", quiet=True)
    assert_frame_equal(again, pl.read_parquet(finished / "out" / "results.parquet"))
    assert {run.info.run_id for run in tracked(moved)[1]} == {
        r.info.run_id for r in tracked(finished)[1]
    }


def test_an_added_model_trains_alone_and_a_removed_one_leaves_the_tables(moved, without_ray):
    before = pl.read_parquet(moved / "out" / "results.parquet")
    models = [STUDY["models"][0] | {"alias": "renamed"}, "mean"]
    after = milbench.run(write_study(moved, **STUDY | {"models": models}), quiet=True)
    columns = ["run_id", "started", "auc"]
    assert_frame_equal(
        after.filter(model="renamed")[columns], before.filter(model="abmil")[columns]
    )
    assert after.filter(model="mean")["started"].min() > before["started"].max()
    assert set(read_csv(moved / "out" / "summary.csv")["model"]) == {"renamed", "mean"}
    assert {child.data.params["run_id"] for child in tracked(moved)[1]} == set(after["run_id"])


def test_one_worker_and_reversed_rows_give_the_same_predictions(finished, moved):
    shutil.rmtree(moved / "out")
    read_csv(moved / "labels.csv").reverse().write_csv(moved / "labels.csv")
    milbench.run(moved / "study.yaml", workers=1, quiet=True)
    assert_frame_equal(
        probabilities(moved / "out"), probabilities(finished / "out"), check_exact=True
    )


def test_on_a_fixed_split_test_labels_change_no_prediction(finished, moved, without_ray):
    split = read_csv(moved / "out" / "splits.csv").filter(split="fold-0")
    split.write_csv(moved / "fixed.csv")
    shutil.rmtree(moved / "out")
    tested = pl.col("slide_id").is_in(split.filter(part="test")["slide_id"].to_list())
    flipped = pl.col("label").replace({"normal": "tumour", "tumour": "normal"})
    labels = read_csv(moved / "labels.csv")
    labels.with_columns(label=pl.when(tested).then(flipped).otherwise("label")).write_csv(
        moved / "labels.csv"
    )
    study = write_study(moved, **STUDY | {"splits": {"scheme": "file", "path": "fixed.csv"}})
    assert milbench.run(study, quiet=True)["auc"].mean() < 0.3
    expected = probabilities(finished / "out").filter(split="fold-0")
    assert_frame_equal(probabilities(moved / "out"), expected, abs_tol=1e-4)


def test_report_rebuilds_everything_from_the_record_alone(finished, moved, no_ray):
    shutil.rmtree(moved / "features")
    for path in (moved / "out").glob("*.*"):
        if path.name != "manifest.json":
            path.unlink()
    milbench.report(moved / "out", quiet=True)
    for name in ("summary.csv", "comparisons.csv", "main_effects.csv", "splits.csv", "slides.csv"):
        assert (moved / "out" / name).read_text() == (finished / "out" / name).read_text()
    assert len(tracked(moved)[1]) == 16


def test_a_margin_reaches_the_comparisons_and_trains_nothing(moved, no_ray):
    milbench.run(write_study(moved, **STUDY | {"analysis": {"margin": 0.5}}), quiet=True)
    tests = pl.read_csv(moved / "out" / "main_effects.csv").drop_nulls("p_equivalent")
    assert set(tests.select("metric", "method").rows()) == {("auc", "patients and retraining")}


def test_results_go_to_any_tracking_uri_and_survive_its_failure(moved, no_ray, capsys):
    uri = sqlite_uri(moved / "elsewhere.db")
    milbench.run(write_study(moved, **STUDY, mlflow={"uri": uri, "experiment": "lab"}), quiet=True)
    client = MlflowClient(uri)
    assert (
        len(client.search_runs([client.get_experiment_by_name("lab").experiment_id])) == 16 + 4 + 1
    )

    runs = milbench.run(write_study(moved, **STUDY, mlflow={"uri": "nonsense://me:secret@place"}))
    assert set(runs["status"]) == {"ok"}
    assert "MLflow is behind" in (said := capsys.readouterr().out)
    assert "secret" not in said + (moved / "out" / "manifest.json").read_text()


def test_failing_runs_and_files_are_listed_and_the_others_finish(tmp_path):
    feature_cohort(tmp_path, classes=("a", "b", "c"))
    (tmp_path / "features" / "000.0.npy").write_bytes(b"half copied")
    (tmp_path / "faulty.py").write_text(FAULTY)
    models = [{"name": "faulty:Faulty", "fault": f, "alias": f} for f in ("crash", "raise", "nan")]
    splits = {"scheme": "holdout"}
    done = cli("run", write_study(tmp_path, models=[*models, "mean"], splits=splits))
    assert (done.returncode, done.stderr) == (3, "")
    runs = pl.read_parquet(tmp_path / "out" / "results.parquet")
    assert runs["status"].to_list() == ["failed"] * 3 + ["ok"]
    assert runs["auc"].null_count() == 3
    report = (tmp_path / "out" / "report.html").read_text()
    for text in ("000.0", "process died", "ValueError", "nan in epoch 1"):
        assert text in done.stdout
        assert text in report
    assert "<planted>" not in report


def test_an_experiment_gives_the_folders_summary_even_after_a_move(finished, moved, no_ray):
    from_folder = milbench.report(moved / "out", quiet=True)
    uri = sqlite_uri(moved / "out" / "mlflow.db")
    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name(STUDY["name"])
    (report,) = client.search_runs([experiment.experiment_id], "run_name = 'report'")
    assert report.info.artifact_uri.startswith(moved.as_uri())
    assert "report.html" in [file.path for file in client.list_artifacts(report.info.run_id)]
    from_mlflow = milbench.report(STUDY["name"], mlflow=uri, into=moved / "copy", quiet=True)
    assert_frame_equal(from_mlflow, from_folder)
    with pytest.raises(milbench.Refusal, match="Did you mean 'planted <b>'"):
        milbench.report("planted", mlflow=uri, into=moved / "copy")


def test_a_server_that_was_down_is_caught_up_by_the_next_command(moved, no_ray, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    uri = f"http://127.0.0.1:{(port := free_port())}"
    assert len(milbench.run(write_study(moved, **STUDY, mlflow={"uri": uri}), quiet=True)) == 16
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    with serving([*command, "--backend-store-uri", "sqlite:///server.db"], port, cwd=moved):
        summary = milbench.report(moved / "out", quiet=True)
        assert_frame_equal(milbench.report(STUDY["name"], mlflow=uri, into=moved / "copy"), summary)
        client = MlflowClient(uri)
        experiment = client.get_experiment_by_name(STUDY["name"]).experiment_id
        (best, *_) = client.search_runs([experiment], order_by=["metrics.auc_mean DESC"])
    assert best.data.metrics["auc_mean"] == summary.filter(metric="auc")["mean"].max()


def test_an_external_set_is_scored_by_the_models_already_trained(finished, moved, without_ray):
    labels = read_csv(moved / "labels.csv").with_columns(patient_id="other " + pl.col("patient_id"))
    labels.write_csv(moved / "external.csv")
    own = {"labels": "labels.csv", "features": "features"}
    datasets = {"abroad": own | {"external_for": "cohort"}, "cohort": own}
    with pytest.raises(milbench.Refusal, match="shares 16 patients with its training set"):
        milbench.check(write_study(moved, **STUDY, datasets=datasets))
    datasets["abroad"]["labels"] = "external.csv"
    with pytest.raises(milbench.Refusal, match=r"shares 32 slides .* as identical files"):
        milbench.run(write_study(moved, **STUDY, datasets=datasets), quiet=True)
    # Each tile twice is another bag with the same mean, so the scores must be the same.
    (moved / "twice").mkdir()
    for path in (moved / "features").iterdir():
        np.save(moved / "twice" / path.name, np.load(path).repeat(2, 0))
    datasets["abroad"]["features"] = "twice"
    runs = milbench.run(write_study(moved, **STUDY, datasets=datasets), quiet=True)
    before = pl.read_parquet(finished / "out" / "results.parquet")
    assert runs.filter(dataset="cohort")["started"].equals(before["started"])
    assert runs.filter(dataset="abroad")["n_test"].to_list() == [32] * 16
    internal = probabilities(finished / "out")
    both = internal.join(probabilities(moved / "out"), internal.columns[:5])
    assert ((both["p_tumour"] - both["p_tumour_right"]).abs() < 1e-5).sum() == 2 * len(internal)
    summary = pl.read_csv(moved / "out" / "summary.csv").filter(dataset="abroad", metric="accuracy")
    assert set(summary["method"]) == {"bootstrap"}
    assert (summary["ci_low"] < summary["mean"]).all()


def test_the_explorer_filters_and_lists_wrong_slides(finished, page):
    script, port = REPOSITORY / "dashboards" / "explorer.py", free_port()
    command = [sys.executable, "-m", "marimo", "run", script, "--headless", "--port", str(port)]
    with serving([*command, "--", "--source", finished / "out"], port):
        page.goto(f"http://127.0.0.1:{port}")
        page.get_by_text("has the best mean AUC").wait_for()
        page.locator("select", has_text="log loss").select_option("log loss")
        page.get_by_text("has the best mean log loss").wait_for()
        page.get_by_role("tab", name="Slides to check first").click()
        wrong = wrong_slides(load_results([finished / "out"]))["slide_id"][0]
        assert page.get_by_role("cell", name=wrong).first.inner_text() == wrong
