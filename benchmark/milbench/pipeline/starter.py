"""`init`: a commented study file, from a look at a label table and a folder."""

import json
import re
import textwrap
from dataclasses import asdict
from pathlib import Path

import polars as pl

from milbench.cohort.cohort import load_cohort
from milbench.cohort.dataset import Columns, Dataset
from milbench.cohort.guessing import Guess, guess_columns
from milbench.cohort.imbalance import REMEDY, imbalance
from milbench.cohort.pathobench import find_task
from milbench.cohort.splits import FromFile, KFold, make_splits
from milbench.errors import Refusal, count, describe, some
from milbench.pipeline.outcome import Outcome
from milbench.pipeline.terminal import Terminal
from milbench.slides.tiling import Tiling
from milbench.storage import refuse_url, write_text
from milbench.study.json_schema import TITLE, study_schema
from milbench.study.loading import DEFAULT_ENCODER

SCHEMA_FILE = "milbench.schema.json"
BLANK = "FILL IN"
METHODS = """
models: # `milbench list` shows them all, with their options
  - probe # logistic regression on the mean tile: the baseline that the others have to beat
  - abmil
augmentations:
  - none
  # - {name: intra_mixup, kind: multilinear}
"""


def init(labels: Path, folder: Path, into: Path, terminal: Terminal) -> Outcome:
    """`into` is the study file, or its folder. The outcome's failures are what is left to do."""
    refuse_url(into)
    path = into if into.suffix.lower() in (".yaml", ".yml") else into / "study.yaml"
    if path.exists() or path.is_symlink():
        raise Refusal(f"{path} exists already. Name another file.")
    task = find_task(labels)
    guess = guess_columns(task.table if task else labels, folder)
    label = None if task else guess.label or BLANK
    columns = Columns(
        slide=guess.slide or BLANK, patient=guess.patient, label=label, site=guess.site
    )
    slides, features = (folder, None) if guess.kind == "slides" else (None, folder)
    dataset = Dataset(labels=labels, slides=slides, features=features, columns=columns)
    to_do, notices, folds = _blanks(guess, dataset), list[str](), KFold.folds
    uneven = None
    if not to_do:
        try:
            notices, folds, uneven = _try(dataset, supplied=task is not None)
        except Refusal as refusal:
            to_do = refusal.problems

    home = path.absolute().parent
    lines = [
        f"# yaml-language-server: $schema={SCHEMA_FILE}",
        "# Relative paths start at this file. `milbench check` names anything that is wrong.",
        *(line for problem in to_do for line in _comment(f"TO DO: {problem}")),
        *(line for notice in notices for line in _comment(f"Note: {notice}")),
        "",
        *_dataset_lines(dataset, guess, home),
        "",
        *_splits_lines(_place(labels, home) if task else None, guess.split, folds),
    ]
    _write(path, "\n".join(lines) + "\n" + METHODS + _training(uneven))

    found = {role: name for role, name in asdict(columns).items() if name and name != BLANK}
    terminal.say(f"{folder} holds the {guess.kind} of {count(len(guess.files), 'id')}.")
    for role, name in found.items():
        terminal.say(f"The {role} column is taken to be '{name}'.")
    if uneven:
        terminal.say(f"{uneven} So the study has `{REMEDY}`.")
    terminal.notices([*notices, *(f"TO DO: {problem}" for problem in to_do)])
    terminal.say(f"Wrote {path}. Read it, and then run `milbench check` on it.")
    return Outcome(pl.DataFrame({"role": list(found), "column": list(found.values())}), to_do)


def _blanks(guess: Guess, dataset: Dataset) -> list[str]:
    if guess.slide is None:
        return [
            f"no column of {dataset.labels.name} names the files, which are "
            f"{some(guess.files, 3)}. Add one that does, or a `slide_table` if its rows are "
            "patients. Then fill in `columns`."
        ]
    if dataset.columns.label == BLANK:
        choices = f", perhaps with {some(guess.labels, 8, ' or ')}" if guess.labels else ""
        return [f"fill in the `label` column{choices}."]
    return []


def _try(dataset: Dataset, supplied: bool) -> tuple[list[str], int, str | None]:
    """What `check` would remark on, as many folds as the rarest class allows, and any imbalance."""
    cohort = load_cohort(dataset)
    patients = cohort.slides.unique(["patient_id", "label"])["label"].value_counts()["count"]
    folds = max(2, min(KFold.folds, *patients))
    make_splits(FromFile(path=dataset.labels) if supplied else KFold(folds=folds), "", cohort, 0)
    bags = cohort.named().unique("patient_id" if cohort.patient_bags else "slide_id")
    return cohort.notices, folds, imbalance(bags["label"])


def _training(uneven: str | None) -> str:
    if uneven:
        return "\n".join([*_comment(f"{uneven} This weighs them equally."), REMEDY, ""])
    return "# training: {seeds: 3} # runs per split\n"


def _dataset_lines(dataset: Dataset, guess: Guess, home: Path) -> list[str]:
    folder = dataset.slides or dataset.features
    assert folder is not None
    columns = dataset.columns
    lines = [
        "datasets:",
        "  cohort:",
        f"    labels: {_place(dataset.labels, home)}",
        f"    {guess.kind}: {_place(folder, home)}",
        "    columns:",
        f"      slide: {_scalar(columns.slide)}",
    ]
    if columns.patient:
        lines.append(f"      patient: {_scalar(columns.patient)} # never on both sides of a split")
    else:
        lines.append("      # patient: COLUMN # or none, if no patient has two slides")
    if columns.label:
        if classes := guess.labels.get(columns.label):
            lines += _comment(f"Its classes: {some(classes)}.", 6)
        if others := [name for name in guess.labels if name != columns.label]:
            lines += _comment(f"Other columns that could be the label: {some(others, 6)}.", 6)
        lines.append(f"      label: {_scalar(columns.label)}")
    if columns.site:
        lines.append(f"      site: {_scalar(columns.site)} # shown against the label")
    lines += [
        "    # positive: CLASS # of two classes; the one that sensitivity refers to",
        "    # where: {COLUMN: VALUE} # keeps only these rows",
        "    # subgroups: [COLUMN] # the report scores each of its values, or bands of its numbers",
        "    # missing: skip # leaves out rows without a file",
    ]
    if dataset.slides:
        lines += [
            "    # mpp: 0.25 # µm/px of slides that state no resolution",
            "",
            f"# tiling: {{mpp: {Tiling.mpp}, size: {Tiling.size}}} # unset, presets have their own",
            f"encoders: [{DEFAULT_ENCODER}] # small and open; `milbench list` shows stronger ones",
        ]
    return lines


def _splits_lines(task: str | None, column: str | None, folds: int) -> list[str]:
    if task:
        return [f"splits: {{scheme: file, path: {task}}} # the task's own folds"]
    lines = [f"splits: {{scheme: kfold, folds: {folds}}} # each patient is tested once"]
    if column:
        lines.append(f"# splits: {{scheme: column, column: {_scalar(column)}}} # the table's own")
    return lines


def _write(path: Path, text: str) -> None:
    schema = path.with_name(SCHEMA_FILE)
    try:
        if not schema.exists() or TITLE.encode() in schema.read_bytes():
            write_text(schema, json.dumps(study_schema(), indent=1) + "\n")
        write_text(path, text)
    except OSError as error:
        raise Refusal(f"cannot write {path} ({describe(error)})") from error


def _place(path: Path, home: Path) -> str:
    whole = path.absolute()
    return _scalar((whole.relative_to(home) if whole.is_relative_to(home) else whole).as_posix())


def _scalar(text: str | None) -> str:
    """Quoted, unless YAML is sure to read it as the same text."""
    if re.fullmatch(r"(?!(?i:true|false|null)$)[A-Za-z/]([\w./ -]*\w)?", text := text or ""):
        return text
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in quoted)


def _comment(text: str, indent: int = 0) -> list[str]:
    margin = " " * indent + "# "
    plain = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.wrap(
        plain,
        100,
        initial_indent=margin,
        subsequent_indent=margin + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
