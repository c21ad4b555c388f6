"""A dataset that is ready to be used: its slides, their files, its classes and its splits."""

from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from milbench.analysis.sites import site_by_label, site_warning
from milbench.cohort.cohort import Cohort
from milbench.cohort.dataset import Columns
from milbench.cohort.splits import Parts
from milbench.errors import count, some
from milbench.slides.regions import Outline
from milbench.study.intake import Intake
from milbench.study.inventory import Source
from milbench.study.types import Typed

LACKS = {
    "coordinates": "tile coordinates are needed and the features have none",
    "grid": "a grid is needed and the tiles' coordinates do not lie on one",
}


@dataclass(frozen=True)
class Prepared:
    cohort: Cohort
    sources: dict[str, Source]
    splits: dict[str, Parts]
    stains: list[str] | None
    intake: Intake | None
    """None for a union of datasets that are read in different ways."""
    typed: Typed = field(default_factory=Typed)
    outlines: dict[str, Outline] = field(default_factory=dict)
    max_tiles: int | None = None
    external_for: str | None = None
    other_for: str | None = None
    columns: Columns = field(default_factory=Columns)
    subset_of: str | None = None
    """The dataset from which this one differs only in having fewer training slides."""
    subgroups: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each column that the report divides the scores by, each slide's cell."""

    @property
    def classes(self) -> list[str]:
        """Those that models learn."""
        return self.cohort.learned

    @cached_property
    def labels(self) -> dict[str, int]:
        """Of each slide. One of a hidden class is Other, which comes after the classes."""
        index = {name: label for label, name in enumerate(self.classes)}
        named = self.cohort.named().select("slide_id", "label").rows()
        return {slide: index.get(name, len(index)) for slide, name in named}

    @cached_property
    def patients(self) -> dict[str, str]:
        """Of each bag."""
        of_slides = dict(self.cohort.slides.select("slide_id", "patient_id").rows())
        return {name: of_slides[slides[0]] for name, slides in self.bags.items()}

    @cached_property
    def bags(self) -> dict[str, list[str]]:
        """The slides of each bag, which goes by its slide's id or its patient's."""
        found: dict[str, list[str]] = {}
        for slide, patient in self.cohort.slides.select("slide_id", "patient_id").rows():
            found.setdefault(patient if self.cohort.patient_bags else slide, []).append(slide)
        return {name: [s for s in own if s in self._used] or own for name, own in found.items()}

    @cached_property
    def _used(self) -> set[str]:
        return {slide for parts in self.splits.values() for slide in parts}

    @property
    def ready_made(self) -> bool:
        return next(iter(self.sources.values())).recipe is None

    @property
    def width(self) -> int | None:
        return next((s.shape.width for s in self.sources.values() if s.shape), None)

    def lacking(self, needs: frozenset[str]) -> str | None:
        """Why these slides cannot serve a method that needs their tiles' positions."""
        if self.cohort.patient_bags and needs & LACKS.keys():
            return "tile coordinates are needed, and a patient's bag has none"
        for need, reason in LACKS.items():
            for name, source in self.sources.items() if need in needs else ():
                if source.recipe and source.recipe.tiling.random and need == "grid":
                    return "a grid of tiles is needed, and `tiling.random` makes none"
                if source.shape and need not in source.shape.offers:
                    return f"{reason} ({name}, for one)"
        return None

    def notices(self) -> list[str]:
        cohort = self.cohort
        found = [*cohort.notices, *self.typed.notices, self._on_sites(), *self._on_regions()]
        unused = sorted(cohort.files.keys() - self._used)
        if unused and not (self.subset_of or self.other_for):
            found.append(f"In no split: {count(len(unused), 'slide')} ({some(unused, 5)}).")
        if odd := [f"{name} ({s.oddity})" for name, s in self.sources.items() if s.oddity]:
            found.append(f"The stated resolution is used, against the objective: {some(odd, 3)}.")
        return [notice for notice in found if notice]

    def _on_sites(self) -> str | None:
        """The study may have named a scanner or an organ as its site, and not the hospital."""
        slides, classes = self.cohort.named(), self.cohort.classes
        if warning := site_warning(site_by_label(slides, classes)):
            return warning
        hospitals = pl.Series(
            [self.cohort.hospitals.get(s) for s in slides["slide_id"]], dtype=pl.String
        )
        warning = site_warning(site_by_label(slides.with_columns(site=hospitals), classes))
        named = some(hospitals.drop_nulls().unique().sort(), 3)
        return warning and (
            f"{warning} The sites here are the hospitals ({named}), "
            f"not '{self.columns.site}'. Remove `site` from `columns` to use them."
        )

    def _on_regions(self) -> list[str]:
        if not self.outlines or not (bare := sorted(self.sources.keys() - self.outlines.keys())):
            return []
        found = f"Without drawn regions: {count(len(bare), 'slide')} ({some(bare, 5)})."
        if any(source.recipe and source.recipe.outline for source in self.sources.values()):
            found += (
                " They are tiled whole, so a model can score by noticing which slides were drawn "
                "on. `select_top` chooses tiles on all slides alike."
            )
        return [found]
