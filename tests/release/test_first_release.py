"""What the first release stored opens whole. `write_fixture.py` says what it holds."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import mlflow.pyfunc
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import milbench
from helpers import probabilities, read_csv


@pytest.fixture
def folder(tmp_path, without_ray):
    with tarfile.open(Path(__file__).with_name("first_release.tar.xz")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def stored(output):
    patterns = ("features/*.h5", "runs/*/record.json", "searches/*.json", "stains/*.json")
    return {path: path.stat().st_mtime_ns for p in patterns for path in output.glob(f"store/{p}")}


def in_mlflow(output):
    with closing(sqlite3.connect(output / "mlflow.db")) as database:
        return dict(database.execute("SELECT run_uuid, lifecycle_stage FROM runs"))


def test_its_report_is_rebuilt_with_the_same_numbers_and_mlflow_runs(folder):
    summary, runs = pl.read_csv(folder / "out/summary.csv"), in_mlflow(folder / "out")
    milbench.report(folder / "out", quiet=True)
    rebuilt = pl.read_csv(folder / "out/summary.csv")
    assert_frame_equal(rebuilt.select(summary.columns), summary)
    assert "abmil (tuned)" in (folder / "out/report.html").read_text()
    assert in_mlflow(folder / "out") == runs


def test_running_it_again_computes_only_what_a_fix_changes(folder):
    output = folder / "out"
    before, scores = stored(output), probabilities(output)
    old = pl.read_parquet(output / "results.parquet")
    new = milbench.run(folder / "study.yaml", quiet=True)
    assert set(new["status"]) == {"ok"}
    # `max` looked for the last class there, and not for the positive one.
    mended = new.join(old, "run_id", "anti")
    assert mended.select("dataset", "model").rows() == [("bags", "max")] * 2
    assert before.items() <= stored(output).items()
    assert [path.name for path in stored(output).keys() - before.keys()] == ["record.json"] * 2
    assert_frame_equal(
        *(x.filter(pl.col("model") != "max") for x in (scores, probabilities(output)))
    )

    # Another way to find the same tiles finds the same features.
    study = json.loads((folder / "study.yaml").read_text())
    study["tiling"]["artefacts"] = "keep"
    (folder / "study.yaml").write_text(json.dumps(study))
    before = stored(output)
    milbench.embed(folder / "study.yaml", quiet=True)
    assert stored(output) == before


@pytest.mark.parametrize(
    ("dataset", "inputs", "model"),
    [
        ("scans", "slides", "abmil (tuned)"),
        ("bags", "features", "max"),
        ("bags", "features", "mine:Own"),
    ],
)
def test_its_models_predict_what_they_did(folder, dataset, inputs, model):
    runs = pl.read_parquet(folder / "out/results.parquet")
    run = runs.filter(dataset=dataset, model=model)["run_id"][0]
    expected = pl.read_parquet(folder / "out/predictions.parquet").filter(run_id=run)
    found = milbench.predict(
        folder / "out", folder / inputs, run=run, trust_code=True, quiet=True, workers=1
    )
    both = expected.join(found, "slide_id")
    assert len(both) == 6
    assert both["p_a_right"].to_list() == pytest.approx(both["p_a"].to_list(), abs=1e-4)


def test_it_gives_heatmaps_and_exports_and_its_export_loads(folder):
    chosen = {"dataset": "scans", "model": "abmil", "quiet": True}
    tiles = milbench.heatmap(folder / "out", "s1", **chosen)
    assert len(tiles) == int(read_csv(folder / "out/slides.csv")["tiles"][0])
    assert len(list(folder.glob("out/heatmaps/s1-*.png"))) == 2
    milbench.export(folder / "out", folder / "again", **chosen)
    assert "milbench." not in "".join(
        (folder / "again" / name).read_text() for name in ("MLmodel", "manifest.json")
    )
    expected = pl.read_parquet(folder / "expected.parquet").filter(slide_id="s1")["p_a"].item()
    for name in ("exported", "again"):
        found = mlflow.pyfunc.load_model(str(folder / name)).predict([folder / "slides/s1.svs"])
        assert found["p_a"].item() == pytest.approx(expected, abs=1e-4)
