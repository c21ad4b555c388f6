"""Holds splits that a user supplies against the cohort, and repairs them on request."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache

from milbench.cohort.cohort import Cohort
from milbench.cohort.files import bare_id, slide_id
from milbench.cohort.labels import fold_label
from milbench.cohort.patients import people
from milbench.cohort.split_file import Listed, Unit
from milbench.errors import Problems, Refusal, count, some

PRECEDENCE = ("test", "val", "train")
SPLITS_SHOWN = 3


def by_slide(listed: Listed, cohort: Cohort, unit: Unit | None) -> Listed:
    """Where the splits list patients, each is replaced by their slides."""
    if unit == "slide":
        return listed
    slides: dict[str, list[str]] = {name: [] for name in cohort.listed_patients}
    owners = people(cohort.slides).join(cohort.slides, "patient_id").sort("slide_id")
    for name, slide in owners["name", "slide_id"].rows():
        slides.setdefault(name, []).append(slide)
    ids = {written for entries in listed.values() for written, _ in entries}
    known = _slide_finder(cohort)
    as_patients = {name: slides[fold_label(name)] for name in ids if fold_label(name) in slides}
    as_slides = {name: [found] for name in ids if (found := known(name))}
    if unit is None and len(as_patients) <= len(as_slides):
        # Where both are numbered from 1, a list of all patients also reads as one of some slides.
        covered = {slide for own in as_patients.values() for slide in own}
        if len(as_slides) == len(as_patients) < len(covered) == len(cohort.files):
            raise Refusal(
                f"the ids in the splits ({some(sorted(ids), 3)}) could be of slides or of "
                "patients. Give a table with the columns split, part, and slide_id or patient_id."
            )
        return listed
    if unit and (strays := sorted(as_slides.keys() - as_patients.keys())) and as_patients:
        raise Refusal(f"the splits list patients, but no patient is called {some(strays, 5)}.")
    cohort.notices.append("The supplied splits list patients. Slides follow their patient.")
    return {
        split: [(slide, part) for name, part in entries for slide in as_patients.get(name, [name])]
        for split, entries in listed.items()
    }


def _slide_finder(cohort: Cohort) -> Callable[[str], str | None]:
    """Gives the table's id for a slide as a split file writes it."""
    ids = cohort.files.keys() | cohort.left_out
    uses = Counter(map(bare_id, ids))
    names = {bare_id(name): name for name in ids if uses[bare_id(name)] == 1}
    names |= {name: name for name in ids}

    @cache
    def known(written: str) -> str | None:
        # pandas writes the id 7 as 7.0 in a column that it has padded with blanks.
        whole = re.sub(r"^(\d+)\.0$", r"\1", written)
        forms = (written, slide_id(written), bare_id(slide_id(written)), whole)
        return next((names[form] for form in forms if form in names), None)

    return known


def checked_splits(
    listed: Listed, cohort: Cohort, *, skip: bool, repair: bool
) -> dict[str, dict[str, str]]:
    """A repair only ever drops slides from train or val, so scores stay on the same test part."""
    patients = dict(cohort.slides.select("slide_id", "patient_id").rows())
    known = _slide_finder(cohort)
    splits, leaks, dropped = {}, {}, []
    used = {known(slide) for entries in listed.values() for slide, _ in entries}
    for split, entries in listed.items():
        pairs = {(name, part) for slide, part in entries if (name := known(slide)) in patients}
        sides = defaultdict(set)
        for slide, part in pairs:
            sides[patients[slide]].add(part)
        home = {who: min(at, key=PRECEDENCE.index) for who, at in sides.items()}
        if cohort.patient_bags:  # a bag is the same in every split, and moves whole
            parts = {s: home[who] for s, who in patients.items() if s in used and who in home}
        else:
            parts = {str(s): part for s, part in sorted(pairs) if part == home[patients[s]]}
        splits[split] = parts
        if leaking := {who: at for who, at in sorted(sides.items()) if len(at) > 1}:
            leaks[split] = leaking
            dropped.append(f"{len(pairs - parts.items())} in {split}")

    problems = Problems()
    if unknown := sorted({s for entries in listed.values() for s, _ in entries if not known(s)}):
        ids = f"{count(len(unknown), 'id')} that the label table lacks: {some(unknown, 5)}."
        if not any(splits.values()):
            problems.add(f"the splits name only {ids} Use its slides' or patients' ids.")
        elif skip:
            cohort.notices.append(f"Skipped in the supplied splits: {ids}")
        else:
            problems.add(f"the splits name {ids} Correct them, or set `missing: skip` in `splits`.")
    if leaks and repair:
        cohort.notices.append(
            f"THE SUPPLIED SPLITS LEAK, and {len(leaks)} of {len(splits)} were repaired by "
            f"dropping slides from train or val ({some(dropped)}). "
            f"The same bags are tested. {_described(leaks)}"
        )
    elif leaks:
        problems.add(
            f"the supplied splits leak, {len(leaks)} of {len(splits)}. "
            f"{_described(leaks)} Move each patient into one part, or set `leaks: repair` in "
            "`splits`, which keeps the test part and drops their other slides."
        )
    problems.refuse_if_any()
    return splits


def _described(leaks: dict[str, dict[str, set[str]]]) -> str:
    sentences = [
        f"In {split}, {count(len(leaking), 'patient')} in more than one part: "
        + some((f"{who} ({' and '.join(sorted(at))})" for who, at in leaking.items()), 20)
        + "."
        for split, leaking in list(leaks.items())[:SPLITS_SHOWN]
    ]
    rest = list(leaks)[SPLITS_SHOWN:]
    return " ".join(sentences) + (f" Likewise {some(rest)}." if rest else "")
