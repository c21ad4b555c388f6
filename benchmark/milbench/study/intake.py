"""How a dataset's slides are read: the tiling, resolution and drawn regions of each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from milbench.cohort import files
from milbench.cohort.dataset import Regions
from milbench.cohort.labels import MISSING, fold_label
from milbench.errors import Problems, Refusal, SlideError, some, suggest
from milbench.options import declared_options
from milbench.slides import regions
from milbench.slides.annotations import FORMATS
from milbench.slides.reader import PLAUSIBLE_MPP
from milbench.slides.regions import Outline
from milbench.slides.tiling import Recipe, Tiling
from milbench.storage import Digests
from milbench.study.inventory import Wanted

MASKS_LOOKED_AT = 5
SIDECARS = (".txt", ".log", ".ini", ".md5", ".sha1", ".sha256")
# Remembered under new names whenever more of a file is read than before.
READABLE, CLASSES = "readable 2", "classes 2"


@dataclass(frozen=True)
class Reading:
    tiling: Tiling | None
    """None for ready-made features."""
    mpp: float | None
    """Of slides that state none."""


@dataclass(frozen=True)
class Intake:
    """It is stored with a model, so that new slides are read as the training slides were."""

    usual: Reading
    types: dict[str, Reading] = field(default_factory=dict)
    seed: int = 0
    regions: Regions | None = None

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        """From a manifest. Settings of the tiling that were added since get their old behaviour."""
        old = {name: each.old for name, each in declared_options(Tiling).items()}

        def completed(reading: dict[str, Any]) -> dict[str, Any]:
            return reading | {"tiling": reading["tiling"] and old | reading["tiling"]}

        types = {kind: completed(each) for kind, each in stored["types"].items()}
        readings = {"usual": completed(stored["usual"]), "types": types}
        return TypeAdapter(cls).validate_python(stored | readings)

    def portable(self) -> Self:
        """Without what holds only for this cohort: its folder, and the resolution of its scans."""
        regions = self.regions
        drawn = replace(regions, path=Path()) if regions and regions.restrict else None
        return replace(self, usual=replace(self.usual, mpp=None), regions=drawn)

    def named_types(self, cells: Mapping[str, str]) -> dict[str, str]:
        """The type of each slide that has one, as `types` spells it."""
        given = {slide: cell for slide, cell in cells.items() if fold_label(cell) not in MISSING}
        names = {fold_label(name): name for name in self.types}
        if names and (odd := sorted({c for c in given.values() if fold_label(c) not in names})):
            raise Refusal(f"`types` lacks {some(odd)}. {suggest(odd[0], self.types)}")
        return {slide: names.get(fold_label(cell), cell) for slide, cell in given.items()}

    def wanted(
        self, path: Path, kind: str | None, mpp: float | None, outline: Outline | None
    ) -> Wanted:
        reading = self.types.get(kind or "", self.usual)
        fallback = reading.mpp or self.usual.mpp
        if reading.tiling is None:
            return Wanted(path, None, mpp or fallback)
        inside = outline if self.regions and self.regions.restrict else None
        return Wanted(path, Recipe(reading.tiling, fallback, self.seed, inside), mpp)


def resolutions(cells: Mapping[str, str]) -> dict[str, float]:
    """From a table's column. A blank cell leaves it to the slide."""
    found, faults = {}, []
    for slide, cell in cells.items():
        if fold_label(cell) not in MISSING:
            try:
                found[slide] = float(cell.replace(",", "."))
            except ValueError:
                found[slide] = 0.0
            if not PLAUSIBLE_MPP[0] <= found[slide] <= PLAUSIBLE_MPP[1]:
                faults.append(f"{slide} ('{cell}')")
    if faults:
        raise Refusal(
            f"the mpp column must hold µm/px from {PLAUSIBLE_MPP[0]} to {PLAUSIBLE_MPP[1]:g}, "
            f"such as 0.25, but does not for {some(faults, 5)}."
        )
    return found


def unread_notices(drawn: Regions | None, slides: set[str]) -> list[str]:
    unread = _unread(drawn, slides) if drawn else []
    return [f"{_not_read(unread)} Till then, where their tumour lies is unknown."] * bool(unread)


def _not_read(names: list[str]) -> str:
    return f"The format of {some(names, 5)} is not read. Export the regions as {FORMATS}."


def _unread(drawn: Regions, slides: set[str]) -> list[str]:
    """Files of no known kind that are named like a slide which has no other regions."""
    known = (*regions.SUFFIXES, *files.SLIDE_SUFFIXES, *files.FEATURE_SUFFIXES, *SIDECARS)
    bare = slides - _named(drawn, regions.SUFFIXES).keys()
    return sorted(
        path.name
        for paths in _named(drawn, ("",)).values()
        for path in paths
        if files.slide_id(path.stem) in bare and not path.name.lower().endswith(known)
    )


def _named(drawn: Regions, suffixes: tuple[str, ...]) -> files.Files:
    try:
        return files.files_by_id(drawn.path, suffixes)
    except Refusal:  # there is none, which `find_outlines` reports
        return {}


def find_outlines(drawn: Regions, slides: set[str], digests: Digests) -> dict[str, Outline]:
    unread = _unread(drawn, slides)
    # To tile such a slide whole would mix what was to be kept apart.
    if unread and (drawn.restrict or not slides & _named(drawn, regions.SUFFIXES).keys()):
        raise Refusal(_not_read(unread))
    found = files.files_by_id(drawn.path, regions.SUFFIXES)
    files.check_one_each(found, slides)
    names = None if drawn.names is None else tuple(drawn.names)
    outlines = {s: Outline(found[s][0], names, drawn.origin) for s in sorted(slides & found.keys())}
    if not outlines:
        raise Refusal(f"no file in {drawn.path} is named like a slide: {some(found, 5)}.")
    problems, seen = Problems(), set[str]()
    absent = {name.casefold(): name for name in names or ()}
    looked_at = 0
    for outline in outlines.values():
        try:
            stamp = digests.stamp(outline.path)
            if not digests.recall(stamp, READABLE):
                outline.check()
                digests.remember(stamp, True, READABLE)
            # A mask has to be decoded for its classes, so look no further than is needed.
            if absent or (names is None and (looked_at < MASKS_LOOKED_AT or not outline.is_mask)):
                classes = digests.recall(stamp, CLASSES) or sorted(outline.classes())
                digests.remember(stamp, classes, CLASSES)
                seen.update(classes)
                looked_at += bool(classes)
                absent = {k: v for k, v in absent.items() if k not in map(str.casefold, classes)}
        except SlideError as error:
            problems.add(str(error))
    if names is None and len({name.casefold() for name in seen}) > 1:
        problems.add(regions.several_classes(seen))
    for name in absent.values():
        problems.add(f"no region is named '{name}'. {suggest(name, sorted(seen)) if seen else ''}")
    problems.refuse_if_any()
    expected = None if names else min(seen, default=None)
    return {slide: replace(outline, expected=expected) for slide, outline in outlines.items()}
