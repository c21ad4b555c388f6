import json

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft7Validator

from helpers import feature_cohort, read_csv
from milbench.cohort.guessing import guess_columns
from milbench.cohort.yaml_files import read_yaml
from milbench.errors import Refusal
from milbench.pipeline import starter
from milbench.pipeline.terminal import Terminal
from milbench.study.plan import make_plan


def init(folder, labels="labels.csv", files="features"):
    return starter.init(folder / labels, folder / files, folder, Terminal(quiet=True))


@pytest.fixture
def table(tmp_path):
    feature_cohort(tmp_path, patients=8)
    return read_csv(tmp_path / "labels.csv")


def test_columns_are_found_by_their_values_and_the_study_is_accepted(tmp_path, table):
    table.select(
        pl.int_range(16).mod(2).alias("patient sex"),
        pl.col("slide_id").str.head(3).alias("no."),
        (pl.col("slide_id") + ".svs").alias("scan: #1"),
        pl.col("label").alias("Befund\nneu"),
        pl.lit("A").alias("Centre"),
        pl.lit("Training").alias("set"),
    ).write_csv(tmp_path / "labels.csv")
    outcome = init(tmp_path)
    assert (dict(outcome.table.rows()), outcome.failures) == (
        {"slide": "scan: #1", "patient": "no.", "label": "Befund\nneu", "site": "Centre"},
        [],
    )
    study = tmp_path / "study.yaml"
    (dataset,) = make_plan(study).datasets.values()
    assert (dataset.cohort.slides["patient_id"].n_unique(), len(dataset.splits)) == (8, 4)
    schema = tmp_path / study.read_text().splitlines()[0].partition("$schema=")[2]
    Draft7Validator(json.loads(schema.read_text())).validate(read_yaml(study))


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (
            lambda t: t.rename({"label": "a"}).with_columns(b="a"),
            "`label` column, perhaps with a or b",
        ),
        (lambda t: t.drop("slide_id"), "no column of labels.csv names the files, which are 000.0"),
        (lambda t: t.vstack(t[0].with_columns(slide_id=pl.lit("ghost"))), "set `missing: skip`"),
    ],
)
def test_what_is_left_to_do_is_said_in_the_file(tmp_path, table, change, left):
    change(table).write_csv(tmp_path / "labels.csv")
    (failure,) = init(tmp_path).failures
    assert left in failure
    assert "# TO DO: " + failure[:30] in (tmp_path / "study.yaml").read_text()
    with pytest.raises(Refusal):
        make_plan(tmp_path / "study.yaml")


def test_an_imbalance_is_named_until_the_study_has_the_remedy_that_init_writes(tmp_path):
    feature_cohort(tmp_path, 8, 1, classes=("normal", "normal", "normal", "tumour"))
    init(tmp_path)
    plan = make_plan(study := tmp_path / "study.yaml")
    assert plan.notices == []
    assert all(model.value.training.class_weights for model in plan.study.models)
    study.write_text(study.read_text().replace("class_weights: true", "class_weights: false"))
    (notice,) = make_plan(study).notices
    assert "'normal' outnumbers 'tumour' 3.0 to 1" in notice
    assert "`training: {class_weights: true}`" in notice


def test_no_file_of_the_users_is_overwritten(tmp_path, table):
    (tmp_path / starter.SCHEMA_FILE).write_text("mine")
    init(tmp_path)
    (tmp_path / "study.yaml").write_text("mine")
    with pytest.raises(Refusal, match="exists already"):
        init(tmp_path)
    assert {(tmp_path / name).read_text() for name in ("study.yaml", starter.SCHEMA_FILE)} == {
        "mine"
    }


@given(
    st.text(min_size=1) | st.sampled_from(["null", "True", "1e5", "a: b", "a #b", "x\u2028y: 1"])
)
def test_users_text_stays_text(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("yaml") / "a.yaml"
    lines = [*starter._comment(text), f"a: {{b: {starter._scalar(text)}}}"]
    path.write_text("\n".join(lines), encoding="utf-8")
    assert read_yaml(path) == {"a": {"b": text}}


def test_the_public_tables(tmp_path, real_data):
    lung = guess_columns(real_data / "lung" / "labels.csv", real_data / "lung" / "features")
    assert (lung.kind, lung.slide, lung.patient) == ("features", "slide_id", "case_id")
    assert (lung.label, lung.site) == ("oncotree_code", "site")

    workbook = real_data / "tables" / "BRACS.xlsx"
    for slide in pl.read_excel(workbook)["WSI Filename"]:
        (tmp_path / f"{slide}.svs").touch()
    outcome = init(tmp_path, workbook, "")
    assert outcome.table["column"].to_list() == ["WSI Filename", "Patient Id", "WSI label"]
    assert not outcome.failures
