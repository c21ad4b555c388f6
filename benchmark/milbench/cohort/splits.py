"""Splits that are stratified by class and never put a patient on two sides."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import polars as pl

from milbench.cohort.cohort import Cohort
from milbench.cohort.split_file import PARTS, read_split_file
from milbench.errors import Problems, Refusal, count, some
from milbench.options import Option

Parts = dict[str, str]
"""train, val or test, for each slide that a split uses."""
Repeats = Annotated[int, Option("how often to split anew", ge=1, le=10_000)]


@dataclass(frozen=True, kw_only=True)
class Scheme:
    validation: Annotated[
        float, Option("share of training patients that choose the epoch", ge=0, le=0.9)
    ] = 0.0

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
            deal = _deal_patients if self.group == "patient" else _deal_sites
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
            tested = _set_aside(cohort.slides, self.test, f"{seed} holdout {repeat}")
            yield f"holdout-{repeat}", _parts(cohort.slides, tested, "test")


@dataclass(frozen=True, kw_only=True)
class FromFile(Scheme):
    """Splits that you supply."""

    path: Annotated[Path, Option("a table of split, slide_id, part and, optionally, dataset")]

    def divide(self, name: str, cohort: Cohort, seed: int) -> Iterator[tuple[str, Parts]]:
        yield from read_split_file(self.path, name, cohort).items()


@dataclass(frozen=True, kw_only=True)
class FromColumn(Scheme):
    """One fixed split, from the label table."""

    column: Annotated[str, Option("says train, val or test for each slide")]

    def divide(self, name: str, cohort: Cohort, seed: int) -> Iterator[tuple[str, Parts]]:
        cells = {slide: cell for slide, cell in sorted(cohort.column(self.column).items()) if cell}
        if unknown := sorted({cell for cell in cells.values() if cell.casefold() not in PARTS}):
            raise Refusal(
                f"the column '{self.column}' must say train, val or test, not {some(unknown)}."
            )
        yield "fixed", {slide: PARTS[cell.casefold()] for slide, cell in cells.items()}


SCHEMES: dict[str, type[Scheme]] = {
    "kfold": KFold,
    "holdout": Holdout,
    "file": FromFile,
    "column": FromColumn,
}


def make_splits(scheme: Scheme, name: str, cohort: Cohort, seed: int) -> dict[str, Parts]:
    """Checked splits, which depend on the seed and the cohort but not on the order of rows."""
    splits = {}
    for split, parts in scheme.divide(name, cohort, seed):
        if scheme.validation and "val" not in parts.values():
            training = [slide for slide, part in parts.items() if part == "train"]
            slides = cohort.slides.filter(pl.col("slide_id").is_in(training))
            chosen = _set_aside(slides, scheme.validation, f"{seed} validation {split}")
            parts |= _parts(slides, chosen, "val")
        splits[split] = parts
    check_splits(splits, cohort, wants_validation=scheme.validation > 0)
    return splits


def check_splits(splits: dict[str, Parts], cohort: Cohort, wants_validation: bool) -> None:
    problems = Problems()
    for split, parts in splits.items():
        if len(problems.found) < 5:
            with problems.gather(f"split {split}"):
                _check(parts, cohort, wants_validation)
    problems.refuse_if_any()


def _check(parts: Parts, cohort: Cohort, wants_validation: bool) -> None:
    sides = defaultdict(set)
    trained = set()
    for slide, patient, label in cohort.slides.select("slide_id", "patient_id", "label").rows():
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
    if untrained := [name for label, name in enumerate(cohort.classes) if label not in trained]:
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


def _deal_patients(slides: pl.DataFrame, folds: int, salt: str) -> list[set[str]]:
    dealt = [patient for stratum in _shuffled_strata(slides, salt) for patient in stratum]
    return [set(dealt[fold::folds]) for fold in range(folds)]


def _deal_sites(slides: pl.DataFrame, folds: int, salt: str) -> list[set[str]]:
    """Each site goes where its classes are scarcest: larger sites tend to go first."""
    if (
        roaming := slides.filter(pl.col("site").n_unique().over("patient_id") > 1)["patient_id"]
        .unique()
        .sort()
        .to_list()
    ):
        raise Refusal(
            f"folds cannot follow sites, for these patients have several: {some(roaming)}."
        )
    sites = {site: rows for (site,), rows in slides.group_by("site")}
    totals = np.bincount(slides["label"])
    filled = np.zeros((folds, len(totals)))
    patients: list[set[str]] = [set() for _ in range(folds)]
    for site in sorted(sites, key=lambda s: (-len(sites[s]) * (128 + shuffle_key(salt, s)[0]), s)):
        shares = np.bincount(sites[site]["label"], minlength=len(totals)) / totals
        fold = np.argmin(filled @ shares)
        filled[fold] += shares
        patients[fold].update(sites[site]["patient_id"])
    return patients


def shuffle_key(salt: str, name: str) -> bytes:
    return hashlib.sha256(f"{salt} {name}".encode()).digest()


def _set_aside(slides: pl.DataFrame, share: float, salt: str) -> set[str]:
    """That share of each stratum, leaving at least one patient on each side where possible."""
    chosen = set()
    for stratum in _shuffled_strata(slides, salt):
        chosen.update(stratum[: min(max(1, round(share * len(stratum))), len(stratum) - 1)])
    return chosen


def _shuffled_strata(slides: pl.DataFrame, salt: str) -> list[list[str]]:
    """Patients, grouped by the rarest class that each has a slide of.

    They are ordered by a hash, which no library version and no order of rows can change.
    """
    pairs = slides.select("patient_id", "label").unique().rows()
    patients_of = Counter(label for _, label in pairs)
    rarest_last = sorted(pairs, key=lambda pair: (patients_of[pair[1]], pair[1]), reverse=True)
    strata = defaultdict(list)
    for patient, label in dict(rarest_last).items():
        strata[label].append(patient)
    return [
        sorted(strata[label], key=lambda name: shuffle_key(salt, name)) for label in sorted(strata)
    ]
