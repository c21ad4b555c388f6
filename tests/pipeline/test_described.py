"""What the report says of a study is what the study did."""

import json
from dataclasses import replace

import polars as pl
import pytest

import milbench
from helpers import feature_cohort, in_process, read_csv, unpublished, write_study
from milbench.analysis.results import Results
from milbench.analysis.summary import Analysis
from milbench.models.abmil import ABMIL
from milbench.pipeline.sources import load_results
from milbench.reporting import methods_training, training
from milbench.reporting.dataset import DatasetView
from milbench.reporting.methods import methods
from milbench.reporting.subgroups import subgroups

COHORT = {"labels": "labels.csv", "features": "features"}
KEYS = {
    "models": ["mean", {"name": "abmil", "alias": "mine", "width": 8, "members": 2, "lr": 0.02}],
    "augmentations": [{"name": "intra_mixup", "alias": "mix"}],
    "splits": {"folds": 2, "repeats": 2, "validation": 0.34},
    "training": {"epochs": 2, "lr": 0.01, "class_weights": True},
}


def run(folder, **dataset):
    datasets = {"cohort": COHORT | dataset}
    with in_process(), unpublished():
        milbench.run(write_study(folder, datasets=datasets, **KEYS), quiet=True)
    return load_results([folder / "out"])


def view_of(results):
    return DatasetView(Analysis(results), "cohort")


def paragraphs(results):
    view = view_of(results)
    (prose,) = methods(view.analysis, [view]).blocks
    return " ".join([*prose.paragraphs, *prose.references])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    feature_cohort(folder := tmp_path_factory.mktemp("described"))
    age = 40 + pl.col("patient_id").str.slice(1).cast(int)
    read_csv(folder / "labels.csv").with_columns(age=age).write_csv(folder / "labels.csv")
    return folder, run(folder)


def test_sizes_are_those_of_the_models(study):
    (table,) = training.settings(view_of(study[1])).blocks
    size = sum(weight.numel() for weight in ABMIL(12, 2, width=8).parameters())
    assert table.shown["parameters"].to_list() == [str(12 * 2 + 2), f"{size:,}"]


def test_the_methods_text(study):
    text = paragraphs(study[1])
    for part in (
        "24 slides of 12 patients (normal: 12, tumour: 12), with tumour as the positive class",
        "2-fold cross-validation, repeated 2 times, stratified by class",
        "33% of the training patients",
        "mine (abmil; Ilse et al., 2018)",
        "mix (intra_mixup; ",
        "Gadermayr et al. MixUp-MIL",
        "members 2, learning rate 0.02) for 2 epochs",
        "weighted by inverse class frequency",
        "the epoch of the lowest validation loss",
        f"Python {study[1].settings['python']}",
    ):
        assert part in text
    assert "timm" not in text


def test_a_solved_model_and_an_unstated_length_are_described_as_such(study):
    results = study[1]
    setups = [json.loads(each) for each in results.setups["setup"]]
    unstated = [json.dumps(s | {"training": s["training"] | {"epochs": None}}) for s in setups]
    stepped = pl.col("run_id").is_in(results.runs.filter(model="mine")["run_id"].to_list())
    losses = pl.col("train_loss", "val_loss")
    results = replace(
        results,
        setups=results.setups.with_columns(setup=pl.Series(unstated)),
        curves=results.curves.with_columns(losses.list.head(stepped.cast(int) * 9)),
    )
    text = paragraphs(results)
    assert "mean was solved to convergence" in text
    assert methods_training.AUTOMATIC_LENGTH in text
    assert "Solved without epochs: mean." in training.learning(view_of(results)).text


def test_subgroups_train_nothing_and_stay_out_of_an_export(study, tmp_path):
    folder, before = study
    results = run(folder, subgroups=["Age"])
    assert results.runs.equals(before.runs)
    shown = subgroups(view_of(results)).blocks[-1].shown
    assert shown.select("group", "patients", "slides").rows() == [
        ("", 12, 24),
        *((band, 4, 8) for band in ("40 to 43", "44 to 47", "48 to 51")),
    ]
    milbench.export(folder / "out", tmp_path, model="mean", quiet=True)
    assert "000.0" not in (tmp_path / "manifest.json").read_text()
    with pytest.raises(milbench.Refusal, match=r"subgroups: .* no column 'ages'.*'age'"):
        run(folder, subgroups=["ages"])


def test_results_that_were_saved_without_the_newer_tables_load(study, tmp_path):
    study[1].save(tmp_path)
    for name in ("setups", "subgroups"):
        (tmp_path / f"{name}.parquet").unlink()
    view = view_of(Results.load(tmp_path))
    assert (methods(view.analysis, [view]), training.settings(view), subgroups(view)) == (None,) * 3
