"""What the docs show works."""

import os
import re
import shlex
from pathlib import Path

import jsonschema
import polars as pl
import pytest
import typer
from ruamel.yaml import YAML
from typer.testing import CliRunner

import milbench
from helpers import (
    REPOSITORY,
    cli,
    feature_cohort,
    new_run,
    planted_part,
    read_csv,
    slide_cohort,
    write_study,
)
from milbench.cli import app
from milbench.study.json_schema import study_schema
from milbench.study.plan import make_plan
from milbench.training.loop import train

PAGES = [
    path.relative_to(REPOSITORY).as_posix()
    for pattern in ("*.md", "docs/*.md")
    for path in sorted(REPOSITORY.glob(pattern))
]


def fenced(page):
    return re.findall(r"```(\w*)\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def blocks(page, language):
    return [text for kind, text in fenced(page) if kind == language]


def test_the_tutorial(tmp_path, monkeypatch, without_ray):
    monkeypatch.chdir(tmp_path)
    for language, text in fenced("docs/tutorial.md"):
        if language == "yaml":
            Path(text.split()[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        for words in map(shlex.split, text.splitlines() if language == "sh" else ()):
            if words[0] == "cd":
                os.chdir(words[1])
            elif words[1] == "demo":  # as users meet it: in a process of its own, on Ray
                done = cli("demo")
                assert (done.returncode, done.stderr) == (0, "")
                assert str(tmp_path / "milbench-demo" / "output" / "report.html") in done.stdout
                summary = pl.read_csv("milbench-demo/output/summary.csv")
                assert summary.filter(metric="auc", model="abmil")["mean"].min() > 0.85
            else:
                done = CliRunner().invoke(app, words[1:], catch_exceptions=False)
                assert done.exit_code == 0, done.output
                assert "Embedding" not in done.output or words[1] == "predict"
    assert "abmil (tuned)" in pl.read_csv("output/summary.csv")["model"]
    assert pl.read_csv("milbench-predictions/predictions.csv")["status"].to_list() == ["ok"]


@pytest.mark.parametrize("page", PAGES)
def test_commands_settings_and_links_exist(page):
    commands = typer.main.get_command(app).commands
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("milbench "):
            _, verb, *arguments = shlex.split(line, comments=True)
            commands[verb].make_context(verb, arguments)  # raises on an unknown option
    for block in blocks(page, "yaml"):
        jsonschema.validate(YAML(typ="safe").load(block), study_schema() | {"required": []})
    path = REPOSITORY / page
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", ["README.md", "docs/study.md"])
def test_the_example_studies_are_valid(tmp_path, page):
    slide_cohort(tmp_path / "colon", count=10, side=256)
    feature_cohort(tmp_path / "lung")
    table = read_csv(tmp_path / "lung" / "labels.csv").rename(
        {"patient_id": "case_id", "label": "oncotree_code"}
    )
    table.with_columns(site=1).write_csv(tmp_path / "lung" / "labels.csv")
    study = {}
    for block in blocks(page, "yaml"):
        study |= YAML(typ="safe").load(block)
        assert len(milbench.check(write_study(tmp_path, **study), quiet=True)) >= 4


def test_the_example_classes_work(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("docs/extending.md", "python")[0])
    keys = slide_cohort(tmp_path, count=4, side=256) | YAML(typ="safe").load(
        blocks("docs/extending.md", "yaml")[0]
    )
    own = make_plan(write_study(tmp_path, **keys)).configurations[-1]
    model, augmentation = own.model.value.component.build, own.augmentation.value.build()
    train([run := new_run(model, planted_part(10), augmentation=augmentation, lr=0.01)])
    assert run.history["train_loss"][-1] < run.history["train_loss"][0] / 2
