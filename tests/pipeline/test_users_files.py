"""milbench replaces only what it wrote, and one study never costs another its results."""

import json
import sqlite3
from collections import Counter
from contextlib import closing
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import milbench
from helpers import feature_cohort, in_process, slide_cohort, write_study
from milbench.cli import app

TABLES = ["summary.csv", "splits.csv", "slides.csv", "report.html", "results.parquet"]
SEARCH = {
    "splits": {"folds": 2, "validation": 0.3},
    "search": {"trials": 2, "training": {"lr": [0.1, 0.01]}},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With a user's own journal in the folder from the start, and a label that no screen likes."""
    folder = tmp_path_factory.mktemp("users")
    feature_cohort(folder, classes=("normal", "tum\x1b[2Jour"))
    (folder / "out").mkdir()
    (folder / "out/optuna.log").write_text("mine")
    study = write_study(folder, name="first", mlflow={"experiment": "shared"})
    with in_process():
        done = CliRunner().invoke(app, ["run", str(study)], color=True, catch_exceptions=False)
    assert done.exit_code == 0
    return folder, done.output


def refused(call, path, *arguments, **options):
    with pytest.raises(milbench.Refusal, match=f"{path.name}, which milbench did not write"):
        call(*arguments, quiet=True, **options)
    assert path.read_bytes().endswith(b"mine")


def test_a_journal_that_is_not_ours_stays(trained, without_ray):
    folder, _ = trained
    journal = folder / "out/optuna.log"
    assert journal.read_text() == "mine"
    refused(milbench.search, journal, write_study(folder, "searched.yaml", **SEARCH))


def test_control_characters_are_spelt_out(trained):
    folder, said = trained
    assert "tum\\x1b[2Jour" in said
    figures = list(folder.glob("out/figures/*.svg"))
    assert any("x1b[2Jour" in figure.read_text() for figure in figures)
    for figure in figures:
        ElementTree.parse(figure)
    shown = [folder / "out/report.html", *folder.glob("out/tables/*.tex")]
    assert "\x1b[2J" not in said + "".join(path.read_text() for path in shown)
    assert "\x1b" not in str(milbench.Refusal("no class '\x1b[2J'"))


@pytest.mark.parametrize("name", [*TABLES, "manifest.json", "mlflow.db"])
def test_a_prediction_does_not_make_a_folder_ours(trained, tmp_path, name, without_ray):
    folder, _ = trained
    (tmp_path / name).write_bytes(b"SQLite format 3\0 mine")
    milbench.predict(folder / "out", folder / "features/000.0.npy", into=tmp_path, quiet=True)
    refused(milbench.run, tmp_path / name, write_study(folder, "into.yaml", output=str(tmp_path)))


@pytest.mark.parametrize("name", ["predictions.csv", "heatmaps/000.0.png"])
def test_a_prediction_spares_users_files(trained, tmp_path, name):
    folder, _ = trained
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(milbench.Refusal, match="did not write"):
        milbench.predict(folder / "out", folder / "features", into=tmp_path, quiet=True)


def test_a_preview_replaces_only_a_preview(tmp_path):
    study = write_study(tmp_path, **slide_cohort(tmp_path, count=4, side=256))
    for _ in range(2):
        milbench.check(study, preview=True, quiet=True)
    (page := tmp_path / "out/preview.html").write_text("mine")
    refused(milbench.check, page, study, preview=True)


def test_another_study_in_the_folder_sets_the_first_aside(trained, without_ray, capsys):
    def stages():
        with closing(sqlite3.connect(output / "mlflow.db")) as database:
            return Counter(
                stage for (stage,) in database.execute("SELECT lifecycle_stage FROM runs")
            )

    folder, _ = trained
    output, aside = folder / "out", folder / "out/earlier/first"
    names = [*TABLES, "manifest.json", *(f"figures/{p.name}" for p in output.glob("figures/*"))]
    before, runs = {name: (output / name).read_bytes() for name in names}, stages()
    second = {"name": "second", "models": ["max"], "mlflow": {"experiment": "shared"}}
    milbench.run(write_study(folder, "second.yaml", **second))
    assert f"'first'. Its report and tables are now in {aside}" in capsys.readouterr().out
    assert {name: (aside / name).read_bytes() for name in names} == before
    assert json.loads((output / "manifest.json").read_text())["name"] == "second"
    assert stages() == runs + runs
    with pytest.raises(milbench.Refusal, match="set aside"):
        milbench.report(aside)

    milbench.run(folder / "study.yaml")
    assert "already trained" in capsys.readouterr().out
    assert stages() == runs + runs


@pytest.mark.parametrize("url", ["s3://bucket/runs", "gs://bucket", "https://host/a", "file:///a"])
def test_urls_are_refused(trained, tmp_path, monkeypatch, url):
    folder, _ = trained
    monkeypatch.chdir(tmp_path)
    output = folder / "out"
    dataset = {"cohort": {"labels": "labels.csv", "features": url}}
    calls = [
        lambda: milbench.run(write_study(folder, "url.yaml", output=url)),
        lambda: milbench.run(write_study(folder, "url.yaml", datasets=dataset)),
        lambda: milbench.predict(output, folder / "features", into=url),
        lambda: milbench.export(output, url),
        lambda: milbench.export_splits(output, url),
        lambda: milbench.report(output, into=url),
        lambda: milbench.heatmap(output, "000.0", into=url),
        lambda: milbench.init(folder / "labels.csv", folder / "features", into=url),
        lambda: milbench.demo(url),
    ]
    for call in calls:
        with pytest.raises(milbench.Refusal, match="is a URL"):
            call()
    assert not [*tmp_path.iterdir(), *folder.glob("*:")]
