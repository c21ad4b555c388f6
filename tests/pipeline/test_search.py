import json
import shutil
import subprocess
import sys
import time

import optuna
import polars as pl
import pytest
from optuna.storages.journal import JournalFileBackend
from polars.testing import assert_frame_equal

import milbench
from helpers import feature_cohort, in_process, probabilities, read_csv, write_study
from milbench.pipeline.sources import load_results
from milbench.runtime.cluster import Cluster

TOUCHY = """
from milbench.models.abmil import ABMIL

class Touchy(ABMIL):
    def __init__(self, features, classes, *, width: int = 8, broken: bool = False):
        super().__init__(features, classes, width=width, attention_width=4)
        self.embed.bias.data /= 0 if broken else 1
"""
STUDY = {
    "models": [{"name": "touchy:Touchy", "alias": "touchy"}],
    "augmentations": ["intra_mixup"],
    "splits": {"folds": 2, "validation": 0.3},
    "training": {"epochs": 6, "lr": 1e-6},
    "search": {
        "trials": 20,
        "training": {"lr": {"low": 1e-6, "high": 0.1, "log": True}},
        "models": {"touchy": {"width": {"low": 4, "high": 16}, "broken": [False, True]}},
        "augmentations": {"intra_mixup": {"beta": {"low": 0, "high": 1}}},
    },
}


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    feature_cohort(folder, patients=24)
    (folder / "touchy.py").write_text(TOUCHY)
    with in_process():
        milbench.search(write_study(folder, **STUDY), quiet=True)
    return folder


def test_the_choice_is_the_best_on_validation_and_lands_in_the_usual_tables(searched):
    results = load_results([searched / "out"])
    assert results.trials["split"].value_counts()["count"].to_list() == [20, 20]
    assert set(results.trials["state"]) == {"complete", "pruned", "failed"}
    for run in results.runs.filter(model="touchy (tuned)").rows(named=True):
        best = (
            results.trials.filter(split=run["split"], state="complete")
            .sort("score")
            .row(0, named=True)
        )
        assert json.loads(run["chosen"]) == json.loads(best["params"])
        # The tested run repeats the chosen trial, whose score is that of the checkpoint it kept.
        losses = results.curves.filter(run_id=run["run_id"])["val_loss"].item()
        assert losses.min() == pytest.approx(best["score"], abs=1e-4)
    gain = (
        pl.read_csv(searched / "out" / "comparisons.csv")
        .filter(metric="log_loss")
        .row(0, named=True)
    )
    assert (gain["axis"], gain["baseline_model"]) == ("tuning", "touchy")
    assert gain["difference"] < -0.1
    shares = (
        results.importance.group_by("option").agg(pl.col("importance").mean()).sort("importance")
    )
    assert shares["option"][-1] == "training.lr"
    assert (searched / "out" / "figures" / "cohort-search-history.pdf").exists()


def test_optuna_opens_the_journal(searched):
    storage = optuna.storages.JournalStorage(
        JournalFileBackend(str(searched / "out" / "optuna.log"))
    )
    assert [summary.n_trials for summary in optuna.get_all_study_summaries(storage)] == [20, 20]


def test_run_keeps_finished_searches_in_the_tables(searched, monkeypatch):
    monkeypatch.setattr(Cluster, "start", lambda _: pytest.fail("Ray was started"))
    assert "touchy (tuned)" in milbench.run(searched / "study.yaml", quiet=True)["model"]


def test_a_lower_budget_keeps_the_tuned_rows(searched, tmp_path, without_ray):
    folder = shutil.copytree(searched, tmp_path / "again")
    study = write_study(folder, **STUDY | {"search": STUDY["search"] | {"trials": 12}})
    tuned = milbench.run(study, quiet=True).filter(model="touchy (tuned)")
    trials = load_results([searched / "out"]).trials.filter(pl.col("trial") <= 12, state="complete")
    best = trials.sort("score").unique("split", keep="first").sort("split")["params"]
    assert list(map(json.loads, tuned["chosen"])) == list(map(json.loads, best))


def test_without_pruning_every_trial_ends_and_a_tuned_model_predicts(
    searched, tmp_path, without_ray
):
    folder = shutil.copytree(searched, tmp_path / "again")
    search = STUDY["search"] | {"prune": False, "trials": 14}
    assert "pruned" in load_results([folder / "out"]).trials.filter(pl.col("trial") <= 14)["state"]
    milbench.search(write_study(folder, **STUDY | {"search": search}), quiet=True)
    assert "pruned" not in load_results([folder / "out"]).trials["state"]
    choice = {"model": "touchy (tuned)", "split": "fold-1"}
    found = milbench.predict(folder / "out", folder / "features", trust_code=True, **choice)
    both = probabilities(folder / "out").filter(**choice).join(found, "slide_id")
    assert (both["p_tumour"] - both["p_tumour_right"]).abs().max() < 1e-6


def test_neither_test_labels_nor_a_kill_change_what_a_fold_chooses(searched, tmp_path):
    folder = shutil.copytree(searched, tmp_path / "again", ignore=shutil.ignore_patterns("out"))
    split = read_csv(searched / "out" / "splits.csv").filter(split="fold-0")
    split.write_csv(folder / "frozen.csv")
    tested = pl.col("slide_id").is_in(split.filter(part="test")["slide_id"].to_list())
    label = pl.when(tested).then(pl.lit("normal")).otherwise("label")
    read_csv(folder / "labels.csv").with_columns(label=label).write_csv(folder / "labels.csv")
    keys = STUDY | {"splits": {"scheme": "file", "path": "frozen.csv"}}

    endless = write_study(
        folder, "endless.yaml", **keys | {"search": STUDY["search"] | {"trials": 9999}}
    )
    with subprocess.Popen([sys.executable, "-m", "milbench", "search", endless]) as process:
        while not list(folder.glob("out/store/searches/*.json")) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    milbench.search(write_study(folder, **keys), quiet=True)

    expected = load_results([searched / "out"]).trials.filter(split="fold-0")
    assert_frame_equal(load_results([folder / "out"]).trials, expected)
    assert_frame_equal(
        probabilities(folder / "out"), probabilities(searched / "out").filter(split="fold-0")
    )
