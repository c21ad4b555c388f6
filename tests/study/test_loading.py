import json
import re

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from helpers import REPOSITORY, write_study
from milbench.cohort.splits import Holdout, KFold
from milbench.cohort.yaml_files import read_yaml
from milbench.errors import Problems, Refusal
from milbench.pipeline.reference import PAGE, reference_page
from milbench.study import entries
from milbench.study.json_schema import study_schema
from milbench.study.loading import SECTIONS, load_study

FEATURES = {"labels": "a.csv", "features": "f"}


@pytest.fixture(scope="module")
def validator():
    return Draft7Validator(json.loads(json.dumps(study_schema())))


def load(path):
    study = load_study(path, problems := Problems())
    problems.refuse_if_any()
    return study


def test_types_and_datasets_refine_the_studys_settings(tmp_path, monkeypatch, validator):
    monkeypatch.setattr(entries, "read_encoders", lambda *_: [])
    slides = {"labels": "a.csv", "slides": "s"}
    types = {"columns": {"type": "kind"}, "types": {"tma": {"tiling": {"size": 32}}, "wsi": None}}
    datasets = {
        "a": slides
        | types
        | {"tiling": {"mpp": 2}, "splits": {"scheme": "holdout"}, "hidden": [3]},
        "b": {"of": "a"},
        "other": slides | {"other_for": "b"},
    }
    study = load(path := write_study(tmp_path, datasets=datasets, tiling={"size": 64}))
    tilings = study.type_tilings["a"] | {"other": study.tilings["other"]}
    assert {name: (each.mpp, each.size) for name, each in tilings.items()} == {
        "tma": (2, 32),
        "wsi": (2, 64),
        "other": (2, 64),
    }
    assert (study.schemes["a"], study.schemes["b"]) == (Holdout(), KFold(folds=2))
    assert study.datasets["a"].hidden == ["3"]
    validator.validate(read_yaml(path))


def laughs(form):
    levels = (f"l{n + 1}: &l{n + 1} {form.replace('ALL', f'*l{n}, ' * 9)}\n" for n in range(12))
    return "l0: &l0 {a: 1}\n" + "".join(levels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (laughs("[ALL]"), "once its aliases"),
        (laughs("{<<: [ALL]}"), "once its aliases"),
        ("models: &a [*a]", "none inside itself"),
        ("models:\n" + "- " * 2000, "must be YAML"),
        ("models: [" + "mean, " * 1001 + "]", "1,001 models"),
        (f"models: &a {list(range(100))}\nstains: *a\nencoders: *a", "200,000 combinations"),
        ("splits: {folds: 1000, repeats: 1000}", "at most 10,000"),
        ("name: !!python/name:os.getcwd", "constructor for the tag"),
        ("name: a\nname: b", "line 2: found duplicate key"),
        ('output: "C:\\Users"', "line 1.*with / in paths"),
        ("name:\xa0a\nseed: 1", "no-break spaces"),
        ("datasets: {labels: a.csv, slides: s}", "each needs a name"),
        ('output: "a\\0"', "output: this path cannot be used"),
        ("output: " + "a" * 300, "name too long"),
    ],
    ids=range(14),
)
def test_a_study_file_past_the_limits_is_refused(tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(Refusal, match=message):
        load(tmp_path / "study.yaml")


def test_a_date_or_a_tilde_can_be_a_name(tmp_path):
    path = tmp_path / "study.yaml"
    path.write_text(
        "output: 2024-01-31\nmodels: mean\ndatasets: {a: {labels: ~$a.xlsx, features: f}}"
    )
    study = load(path)
    assert study.output.root == tmp_path / "2024-01-31"
    assert study.datasets["a"].labels == tmp_path / "~$a.xlsx"
    with pytest.raises(Refusal, match="is a folder"):
        load(tmp_path)


def test_the_schema_is_valid_and_has_every_section(validator):
    Draft7Validator.check_schema(validator.schema)
    assert set(SECTIONS) <= validator.schema["properties"].keys()


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("configs/*.yaml")), ids=lambda p: p.name)
def test_the_example_studies_fit_the_schema(validator, path):
    validator.validate(read_yaml(path))


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ({"models": "abmil", "training": None}, True),
        ({"models": [{"name": "dsmil", "query": "linear", "lr": 0.1, "alias": 1}]}, True),
        ({"augmentations": [{"name": "chain", "steps": ["intra_mixup"]}]}, True),
        ({"datasets": {"a": FEATURES | {"mpp": 0.5, "positive": 1}}}, True),
        ({"sed": 1}, False),
        ({"models": ["abmill"]}, False),
        ({"models": [{"name": "mean", "query": "linear"}]}, False),
        ({"augmentations": [{"name": "chain", "steps": [{"name": "none", "a": 1}]}]}, False),
        ({"training": {"lr": 0}}, False),
        ({"training": {"betas": [0.5]}}, False),
        ({"splits": {"test": 0.2}}, False),
        ({"datasets": {"a": {"features": "f"}}}, False),
        ({"datasets": {"a": FEATURES | {"splits": {"scheme": "file"}}}}, False),
        ({"datasets": {"a": FEATURES | {"columns": {"lable": "x"}}}}, False),
    ],
)
def test_the_schema_and_the_reader_agree(tmp_path, validator, keys, valid):
    load_study(path := write_study(tmp_path, **keys), problems := Problems())
    assert (not problems.found, validator.is_valid(read_yaml(path))) == (valid, valid)


def test_the_manuals_examples_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "read_encoders", lambda *_: [])
    page = (REPOSITORY / "docs" / "tables.md").read_text(encoding="utf-8")
    blocks = [YAML(typ="safe").load(block) for block in re.findall("(?s)```yaml(.*?)```", page)]
    names = [list(load(write_study(tmp_path, **keys)).datasets) for keys in blocks]
    assert names == [["breast"], ["colon"], ["by-column", "by-id"], ["cohort"], ["cohort"]]


def test_the_reference_is_current():
    remedy = "run `python -m milbench.pipeline.reference`"
    assert (REPOSITORY / PAGE).read_text(encoding="utf-8") == reference_page(), remedy
