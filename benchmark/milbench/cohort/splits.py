"""Splits that are stratified by class and never put a patient on two sides."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import polars as pl

from milbench.cohort.cohort import Cohort
from milbench.cohort.dealing import deal_patients, deal_sites, set_aside
from milbench.cohort.labels import fold_label
from milbench.cohort.split_file import PARTS, Listed, read_split_files
from milbench.cohort.supplied import by_slide, checked_splits
from milbench.errors import Problems, Refusal, count, some
from milbench.options import Option

Parts = dict[str, str]
"""train, val or test, for each slide that a split uses."""
MAX_SPLITS = 10_000
Repeats = Annotated[int, Option("how often to split anew", ge=1, le=MAX_SPLITS)]


@dataclass(frozen=True, kw_only=True)
class Scheme:
    validation: Annotated[
        float | None,
        Option("share of training patients that choose the epoch; 0 scores the last", ge=0, le=0.9),
    ] = None

    def divide(self, name: str, cohort: Cohort, seed: int) -> Iterator[tuple[str, Parts]]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class KFold(Scheme):
    """Each patient is tested once per repeat."""

    folds: Annotated[int, Option("how many parts", ge=2, le=1000)] = 5
    repeats: Repeats = 1
    group: Annotated[Literal["patient", "site"], Option("what no fold shares with another")] = (
        "patient"
    )

    def __post_init__(self) -> None:
        if self.folds * self.repeats > MAX_SPLITS:
            raise Refusal(f"folds × repeats may be at most {MAX_SPLITS:,}. Lower one.")

    def divide(self, name: str, cohort: Cohort, seed: int) -> Iterator[tuple[str, Parts]]:
        unit = "patient_id" if self.group == "patient" else "site"
        if cohort.slides[unit].null_count() or (cohort.slides[unit] == "").any():
            raise Refusal(
                "`group: site` needs every slide's site. Name it with `columns: {site: ...}`."
            )
        rarest, fewest = _rarest_class(cohort, unit)
        if fewest < self.folds:
            remedy = f"Use `folds: {fewest}`." if fewest > 1 else "Remove or merge that class."
            raise Refusal(
                f"class '{rarest}' has {count(fewest, self.group)}, too few for "
                f"{self.folds} folds. {remedy}"
            )
        for repeat in range(self.repeats):
            deal = deal_patients if self.group == "patient" else deal_sites
            for fold, tested in enumerate(
                deal(cohort.slides, self.folds, f"{seed} kfold {repeat}")
            ):
                yield f"fold-{repeat * self.folds + fold}", _parts(cohort.slides, tested, "test")


@dataclass(frozen=True, kw_only=True)
class Holdout(Scheme):
    """Independent random splits."""

    test: Annotated[float, Option("share of patients to test on", gt=0, lt=1)] = 0.2
    repeats: Repeats = 1

    def divide(self, name: str, cohort: Cohort, seed: int) -> Iterator[tuple[str, Parts]]:
        rarest, patients = _rarest_class(cohort, "patient_id")
        if patients < 2:
            raise Refusal(
                f"class '{rarest}' has 1 patient, so it cannot be tested. Remove or merge it."
            )
        for repeat in range(self.repeats):
            tested = set_aside(cohort.slides, self.test, f"{seed} holdout {repeat}")
            yield f"holdout-{repeat}", _parts(cohort.slides, tested, "test")


@dataclass(frozen=True, kw_only=True)
class Supplied(Scheme):
    leaks: Annotated[
        Literal["refuse", "repair"],
        Option("repair keeps a patient in test, or else in val, and drops their other slides"),
    ] = "refuse"
    test_on: Annotated[
        Literal["test", "val"], Option("val scores that part, of splits that have no test part")
    ] = "test"

    def with_test_part(self, listed: Listed) -> Listed:
        """A part that is scored must not also choose the epoch, so `val` becomes `test`."""
        for split, entries in listed.items():
            val, test = ({name for name, at in entries if at == part} for part in ("val", "test"))
            repaired = test and self.leaks == "repair"
            if self.test_on == "test" and val and test in (val, set()) and not repaired:
                raise Refusal(
                    f"split {split}: its test part is {'the same as val' if test else 'empty'}. "
                    "To score the val part, set `test_on: val` in `splits`. It then no longer "
                    "chooses the epoch; `validation: 0.2` sets training patients aside for that."
                )
            if self.test_on == "val" and test not in (val, set()):
                raise Refusal(f"split {split} has a test part. Remove `test_on` from `splits`.")
        return {
            split: [(name, "test" if at == self.test_on else at) for name, at in entries]
            for split, entries in listed.items()
        }


@dataclass(frozen=True, kw_only=True)
class FromFile(Supplied):
    """Splits that you supply: an output's `splits.csv`, CLAM's files or a Patho-Bench task."""

    path: Annotated[Path, Option("the file, or the folder of CLAM's files or of the task")]
    missing: Annotated[Literal["refuse", "skip"], Option("ids that the label table lacks")] = (
        "refuse"
    )

    def divide(self, name: str, cohort: Cohort, seed: int) -> Iterator[tuple[str, Parts]]:
        listed, unit = read_split_files(self.path, name)
        listed = by_slide(self.with_test_part(listed), cohort, unit)
        yield from checked_splits(
            listed, cohort, skip=self.missing == "skip", repair=self.leaks == "repair"
        ).items()


@dataclass(frozen=True, kw_only=True)
class FromColumn(Supplied):
    """One fixed split, from the label table."""

    column: Annotated[str, Option("says train, val or test for each slide")]

    def divide(self, name: str, cohort: Cohort, seed: int) -> Iterator[tuple[str, Parts]]:
        cells = {slide: cell for slide, cell in sorted(cohort.column(self.column).items()) if cell}
        if unknown := sorted({cell for cell in cells.values() if fold_label(cell) not in PARTS}):
            raise Refusal(
                f"the column '{self.column}' must say train, val or test, not {some(unknown)}."
            )
        listed = {"fixed": [(slide, PARTS[fold_label(cell)]) for slide, cell in cells.items()]}
        yield from checked_splits(
            self.with_test_part(listed), cohort, skip=False, repair=self.leaks == "repair"
        ).items()


SCHEMES: dict[str, type[Scheme]] = {
    "kfold": KFold,
    "holdout": Holdout,
    "file": FromFile,
    "column": FromColumn,
}


def make_splits(scheme: Scheme, name: str, cohort: Cohort, seed: int) -> dict[str, Parts]:
    """Checked splits, which depend on the seed and the cohort but not on the order of rows.

    What was repaired or skipped in supplied splits is added to `cohort.notices`.
    """
    splits = {}
    for split, parts in scheme.divide(name, cohort, seed):
        if scheme.validation and "val" not in parts.values():
            training = [slide for slide, part in parts.items() if part == "train"]
            slides = cohort.slides.filter(pl.col("slide_id").is_in(training))
            chosen = set_aside(slides, scheme.validation, f"{seed} validation {split}")
            parts |= _parts(slides, chosen, "val")
        splits[split] = parts
    check_splits(splits, cohort, wants_validation=bool(scheme.validation))
    return splits


def check_splits(splits: dict[str, Parts], cohort: Cohort, wants_validation: bool) -> None:
    problems = Problems()
    for split, parts in splits.items():
        if len(problems.found) < 5:
            with problems.gather(f"split {split}"):
                _check(parts, cohort, wants_validation)
    problems.refuse_if_any()


def describe_parts(splits: dict[str, Parts], cohort: Cohort) -> str:
    """The slides of each class in each part, from the fewest to the most in any split."""
    labels = dict(cohort.slides.select("slide_id", "label").rows())
    counts = [Counter((part, labels[s]) for s, part in each.items()) for each in splits.values()]

    def span(part: str, label: int) -> str:
        sizes = [each[part, label] for each in counts]
        return "–".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))

    # After a count, a class such as 0 would read as another number.
    names = [f"of class {name}" if name[0].isdigit() else name for name in cohort.classes]
    used = {part for each in counts for part, _ in each}
    return "; ".join(
        f"{part}: " + some(f"{span(part, at)} {name}" for at, name in enumerate(names))
        for part in ("train", "val", "test")
        if part in used
    )


def _check(parts: Parts, cohort: Cohort, wants_validation: bool) -> None:
    sides = defaultdict(set)
    trained = set()
    for slide, patient, label in cohort.named().select("slide_id", "patient_id", "label").rows():
        if part := parts.get(slide):
            sides[patient].add(part)
        if part == "train":
            trained.add(label)
    if leaking := [
        f"{who} ({' and '.join(sorted(at))})" for who, at in sides.items() if len(at) > 1
    ]:
        raise Refusal(
            f"{count(len(leaking), 'patient')} in more than one part: {some(leaking)}. "
            "Move all slides of a patient into one part."
        )
    if untrained := [name for name in cohort.learned if name not in trained]:
        raise Refusal(
            f"no training slide is of class {some(untrained)}. Add some, or drop the class."
        )
    for part in ("test", "val") if wants_validation else ("test",):
        if part not in parts.values():
            raise Refusal(f"its {part} part is empty. It needs at least one patient.")


def _rarest_class(cohort: Cohort, unit: str) -> tuple[str, int]:
    """Its name, and how many patients or sites have it."""
    return cohort.named().group_by("label").agg(pl.col(unit).n_unique()).sort(unit, "label").row(0)


def _parts(slides: pl.DataFrame, chosen: set[str], part: str) -> Parts:
    pairs = slides.select("slide_id", "patient_id").rows()
    return {slide: part if patient in chosen else "train" for slide, patient in pairs}
