import cv2
import h5py
import numpy as np
import polars as pl
import pytest

import milbench
from helpers import feature_cohort, grid_coords, read_csv, slide_cohort, write_study
from milbench.study.plan import make_plan

POSITIONAL = """
from milbench.models.mean import MeanPool

class Positional(MeanPool):
    needs = frozenset({{"{need}"}})
"""


@pytest.fixture
def folder(tmp_path):
    feature_cohort(tmp_path)
    return tmp_path


def problems(study):
    with pytest.raises(milbench.Refusal) as refusal:
        milbench.check(study, quiet=True)
    return refusal.value.problems


def test_what_looks_like_a_number_is_text_as_it_was_typed(folder):
    table = read_csv(folder / "labels.csv")
    table.with_columns(batch=np.repeat(["1.1", "1.10", "1.10"], 8)).write_csv(folder / "labels.csv")
    (folder / "study.yaml").write_text(
        "output: 2019_1\nmodels: [{name: mean, alias: 1e3}]\ntraining: {lr: 1e-3, epochs: 1_0}\n"
        "datasets: {007: {labels: labels.csv, features: features, where: {batch: 1.10}}}\n"
        "splits: {folds: 2}"
    )
    plan = make_plan(folder / "study.yaml")
    (model,) = plan.study.models
    assert (len(plan.datasets["007"].sources), plan.study.output.root.name) == (16, "2019_1")
    assert (model.label, model.value.training.lr, model.value.training.epochs) == ("1e3", 0.001, 10)


def test_a_users_own_store_does_not_make_their_tables_ours(folder):
    (folder / "store" / "features").mkdir(parents=True)
    (folder / "summary.csv").write_text("mine")
    assert (
        "summary.csv, which milbench did not write" in problems(write_study(folder, output="."))[0]
    )


def test_a_union_can_predict_whichever_of_its_datasets_has_regions(tmp_path):
    keys = slide_cohort(tmp_path, count=4)
    (tmp_path / "regions").mkdir()
    cv2.imwrite(tmp_path / "regions" / "s1.png", 255 * np.eye(96, dtype=np.uint8))
    bare = keys["datasets"]["cohort"]
    keys["datasets"] = {"a": bare | {"regions": {"path": "regions"}}, "b": bare}
    keys["datasets"]["both"] = {"of": ["a", "b"]}
    assert make_plan(write_study(tmp_path, **keys)).datasets["both"].intake.usual.tiling.size == 64


def test_every_problem_is_named_at_once_and_nothing_is_written(folder):
    (folder / "features" / "003.1.npy").unlink()
    found = problems(
        write_study(
            folder,
            sed=1,
            models=["abmill", {"name": "dsmil", "querry": "linear", "lr": -1}],
            augmentations=[{"name": "intra_mixup", "kind": "cubic"}],
            training={"epochs": "many"},
            splits={"scheme": "holdout", "folds": 3},
        )
    )
    expected = [
        "unknown key 'sed'. Did you mean 'seed'?",
        "training.epochs: should be a valid integer",
        "models[1]: unknown model 'abmill'. Did you mean 'abmil'?",
        "models[2]: unknown key 'querry'. Did you mean 'query'?",
        "models[2].lr: should be greater than 0, but is -1",
        "augmentations[1].kind: should be 'linear' or 'multilinear'",
        "splits (holdout): unknown key 'folds'",
        "003.1 (row 9)",
    ]
    assert len(found) == len(expected)
    for text, problem in zip(expected, found, strict=True):
        assert text in problem
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"models": []}, "'models' is required"),
        ({"models": ["abmil", {"name": "abmil", "gated": False}]}, "same settings as models[1]"),
        ({"models": ["max", {"name": "mean", "alias": "max"}]}, "two entries go by 'max'"),
        ({"models": ["nowhere:Model"]}, "cannot import"),
        ({"models": ["json:loads"]}, "must be a subclass"),
        ({"training": {"patience": 3}}, "needs a validation part"),
        ({"training": {"epochs": True}}, "expected a number"),
        ({"training": {"min_lr": 1e-6}}, "needs `schedule: cosine`"),
        ({"training": {"seeds": 10_000}, "splits": {"folds": 2, "repeats": 11}}, "the limit is"),
        ({"datasets": {"a": {"labels": "labels.csv"}}}, "either `slides` or `features`"),
        ({"datasets": {"a": {"labels": "no.csv", "features": "features"}}}, "does not exist"),
        ({"splits": {"group": "site"}}, "needs every slide's site"),
        ({"analysis": {"metric": "aucc"}}, "Did you mean 'auc'"),
        ({"analysis": {"baseline_model": "max"}}, "no model goes by 'max'"),
        ({"search": {"training": {"lr": [0.1, 0.2]}}}, "`search` needs a validation part"),
        ({"search": {"training": {"lr": {"low": 0, "high": 1}}}}, "should be greater than 0"),
        ({"search": {"training": {"lr": 0.1}}}, "write a range as"),
        ({"search": {"models": {"mean": {"width": [1]}}}}, "unknown key 'width'"),
        ({"stains": ["none", "macenko"]}, "cannot be normalised"),
        ({"stains": [{"name": "macenko", "reference": "he.png"}]}, "fixed, training or an image"),
        (
            {"augmentations": [{"name": "chain", "steps": ["noise", "blur"]}]},
            "unknown augmentation 'blur'",
        ),
        (
            {
                "augmentations": [
                    {
                        "name": "chain",
                        "steps": ["psemix", {"name": "intra_mixup", "pairing": "spatial"}],
                    }
                ]
            },
            "step 2 needs the tiles' coordinates",
        ),
        ({"datasets": {"a": {"of": "b"}}}, "'b' must be a dataset that is trained on"),
        ({"output": "labels.csv/out"}, "cannot write"),
    ],
)
def test_refusals(folder, keys, message):
    (problem,) = problems(write_study(folder, **keys))
    assert message in problem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: [a]\nmodels: [b]", "line 2: found duplicate key"),
        ("a:\n\t- b", "line 2"),
        ("", "must hold"),
    ],
)
def test_broken_yaml_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    assert message in problems(tmp_path / "study.yaml")[0]


def test_a_users_own_tables_are_never_overwritten(folder):
    (folder / "slides.csv").write_text("mine")
    assert "would overwrite" in problems(write_study(folder, output="."))[0]


def test_mixed_widths_are_refused_by_file(folder):
    np.save(folder / "features" / "004.0.npy", np.ones((3, 7)))
    assert "7 in 004.0.npy" in problems(write_study(folder))[0]


def test_yaml_as_people_type_it(folder):
    (folder / "s.yaml").write_text(
        "datasets: {2024: {labels: labels.csv, features: features}}\n"
        "models: [{name: ABMIL, gated: yes, lr: 1e-3}, mean]\ntraining: {epochs: 7}\n"
    )
    study = make_plan(folder / "s.yaml").study
    abmil, mean = (model.value for model in study.models)
    assert abmil.component.options["gated"] is True
    assert (abmil.training.lr, abmil.training.epochs, mean.training.lr) == (1e-3, 7, 2e-4)
    assert study.output.root == folder / "runs" / "s"


def test_entries_go_by_alias_or_name_with_options_only_where_they_clash(folder):
    models = [
        {"name": "abmil", "gated": True},
        {"name": "dsmil", "lr": 0.1},
        {"name": "dsmil", "lr": 0.1, "query": "linear"},
        {"name": "dsmil", "alias": "plain"},
    ]
    plan = milbench.check(write_study(folder, models=models), quiet=True)
    assert plan["model"].to_list() == ["abmil", "dsmil", "dsmil(query=linear)", "plain"]


@pytest.mark.parametrize(
    ("need", "kept", "reason"),
    [("order", 3, "the augmentation destroys"), ("coordinates", 2, "the features have none")],
)
def test_what_cannot_work_is_left_out_with_the_reason(folder, need, kept, reason):
    (folder / "own.py").write_text(POSITIONAL.format(need=need))
    study = write_study(folder, models=["mean", "own:Positional"], augmentations=["none", "remix"])
    plan = make_plan(study)
    assert len(plan.configurations) == kept
    assert reason in plan.notices[0]


def test_a_users_source_is_part_of_the_key(folder):
    study, identities = write_study(folder, models=["own:Positional"]), []
    for comment in ("", "", "# edited"):
        (folder / "own.py").write_text(POSITIONAL.format(need="order") + comment)
        identities.append(make_plan(study).study.models[0].value.component.identity)
    assert identities[0] == identities[1] != identities[2]


def test_the_plan_says_where_a_grid_is_missing_or_goes_unseen(tmp_path):
    keys = slide_cohort(tmp_path, count=4, side=256) | {"models": ["mean", "grid_attention"]}
    (notice,) = make_plan(write_study(tmp_path, **keys, augmentations=["grid_transforms"])).notices
    assert "do not read position" in notice
    assert "grid_attention" not in notice
    plan = make_plan(write_study(tmp_path, **keys | {"tiling": {"random": 9}}))
    assert "`tiling.random` makes none: grid_attention" in plan.notices[0]

    scattered = np.random.default_rng(0).integers(9000, size=(50, 2))
    for number in range(4):
        with h5py.File(tmp_path / f"s{number}.h5", "w") as file:
            file["features"] = np.ones((50, 3))
            file["coords"] = scattered if number == 2 else grid_coords(50)
    keys["datasets"] = {"a": {"labels": "labels.csv", "features": "."}}
    assert "do not lie on one (s2, for one)" in make_plan(write_study(tmp_path, **keys)).notices[0]


def test_so_is_the_source_of_its_helpers(folder):
    (folder / "own.py").write_text("import own_helper" + POSITIONAL.format(need="order"))
    study, identities = write_study(folder, models=["own:Positional"]), []
    for text in ("a = 1", "a = 1", "a = 22"):
        (folder / "own_helper.py").write_text(text)
        identities.append(make_plan(study).study.models[0].key)
    assert identities[0] == identities[1] != identities[2]


def test_an_external_set_is_tiled_like_its_training_set(tmp_path):
    keys = slide_cohort(tmp_path, count=4, side=256)
    slide_cohort(tmp_path / "abroad", count=2, side=288)
    (tmp_path / "other.csv").write_text("slide_id,patient_id,label\ns0,q0,0\ns1,q1,1\n")
    keys["datasets"]["cohort"]["tiling"] = {"mpp": 1, "size": 32}
    keys["datasets"]["small"] = {"of": "cohort", "max_tiles": 4}
    keys["datasets"]["abroad"] = {
        "labels": "other.csv",
        "slides": "abroad/slides",
        "external_for": "small",
    }
    tilings = make_plan(write_study(tmp_path, **keys)).study.tilings
    assert (tilings["abroad"].mpp, tilings["abroad"].size) == (1, 32)


def test_what_could_never_be_built_is_refused_before_any_work(tmp_path):
    feature_cohort(tmp_path, classes="abc")
    search = {"augmentations": {"intra_mixup": {"neighbours": {"low": 2, "high": 9}}}}
    keys = {
        "augmentations": ["intra_mixup"],
        "search": search,
        "splits": {"folds": 2, "validation": 0.3},
    }
    found = problems(write_study(tmp_path, models=[{"name": "dtfd", "distil": "maxs"}], **keys))
    assert ["Use afs" in found[0], "no effect on random pairing" in found[1]] == [True, True]


def test_an_external_set_may_lack_a_class_but_not_add_one(folder, capsys):
    labels = (
        read_csv(folder / "labels.csv")
        .with_columns(patient_id="b" + pl.col("slide_id"))
        .filter(label="normal")
    )
    own = {"labels": "labels.csv", "features": "features"}
    feature_cohort(folder / "b", seed=1)
    abroad = {"labels": "b.csv", "features": "b/features", "external_for": "a"}
    study = write_study(folder, datasets={"a": own, "b": abroad})
    labels.write_csv(folder / "b.csv")
    milbench.check(study)
    assert "normal: 12, tumour (positive): 0" in capsys.readouterr().out
    labels.with_columns(label=1).write_csv(folder / "b.csv")
    assert "its training set has no class 1" in problems(study)[0]
