"""One entry under `datasets` in a study file."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from milbench.cohort.labels import fold_label
from milbench.errors import Problems, Refusal, some
from milbench.options import Option

SLIDE_COLUMNS = (
    *("slide_id", "slide", "slide_name", "filename", "file", "wsi_id", "wsi", "wsi_filename"),
    *("image_id", "image", "image_name", "bag_name", "bag_id", "bag", "file_name", "sample_id"),
)
PATIENT_COLUMNS = (
    *("patient_id", "patient", "patient_name", "patient_number", "patient_no", "patient_nr"),
    *("patient_barcode", "bcr_patient_barcode", "pat_id", "pid", "mrn", "subject_id", "subject"),
    *("participant_id", "participant", "donor_id", "donor", "case_id", "case", "case_number"),
    *("case_no", "case_submitter_id", "submitter_id", "cases.submitter_id", "cases.case_id"),
)
LABEL_COLUMNS = ("label", "labels", "class", "target")
EXCLUDES = {
    "features": ("tiling", "stains", "types", "type_classifier"),
    "external_for": ("positive", "stains", "splits"),
    "other_for": (
        "external_for",
        "hidden",
        "splits",
        "positive",
        "stains",
        "label_map",
        "slide_table",
        "subgroups",
    ),
}

Where = Annotated[
    dict[str, Any], Option("for columns of the label table, the value or values to keep")
]
Stains = Annotated[list[str] | None, Option("which of the study's `stains` apply; by default all")]


@dataclass(frozen=True, kw_only=True)
class Columns:
    slide: Annotated[str | None, Option("found unprompted if it has a usual name")] = None
    patient: Annotated[str | None, Option("likewise; `none` if each slide is a patient")] = None
    label: Annotated[str | None, Option("found unprompted if named label, class or target")] = None
    mpp: Annotated[str | None, Option("each slide's µm/px, which outranks the file's own")] = None
    type: Annotated[str | None, Option("which of the dataset's `types` a slide is")] = None
    site: Annotated[
        str | None, Option("hospital or scanner, shown against the label; found unprompted")
    ] = None


@dataclass(frozen=True, kw_only=True)
class SlideType:
    """What differs for one kind of slide, such as tissue microarray cores."""

    mpp: Annotated[
        float | None, Option("µm/px of those that state no resolution", ge=0.05, le=20)
    ] = None
    tiling: Annotated[Any, Option("what differs from the dataset's `tiling`")] = None


@dataclass(frozen=True, kw_only=True)
class Regions:
    """Drawn tumour regions, which label tiles."""

    path: Annotated[Path, Option("a folder of GeoJSON, XML or mask files, named like the slides")]
    names: Annotated[
        list[str] | None,
        Option("the classes, or mask colours, that are tumour, if there are several"),
    ] = None
    origin: Annotated[
        Literal["canvas", "scan"] | None,
        Option("where their coordinates start; by default as in the viewer that writes the format"),
    ] = None
    restrict: Annotated[bool, Option("tile only inside them, on slides that have a file")] = False


@dataclass(frozen=True, kw_only=True)
class Dataset:
    labels: Annotated[Path, Option("a CSV, TSV, Excel or Parquet table, or a Patho-Bench task")]
    sheet: Annotated[str | None, Option("of a workbook; by default the first with a header")] = None
    slide_table: Annotated[
        Path | None,
        Option("a table of slides and their patients, if `labels` has a row per patient"),
    ] = None
    slides: Annotated[Path | None, Option("a folder of slides")] = None
    features: Annotated[Path | None, Option("or a folder of .h5, .pt, .npy or .csv features")] = (
        None
    )
    columns: Annotated[Columns, Option("the table's column names")] = field(default_factory=Columns)
    patient_pattern: Annotated[
        str | None, Option("a regular expression whose group finds the patient in a slide's id")
    ] = None
    where: Where = field(default_factory=dict)
    label_map: Annotated[
        dict[Any, str | int | None] | None, Option("a class for each label; null leaves it out")
    ] = None
    positive: Annotated[
        str | None, Option("of two learned classes; by default as their names tell, or the last")
    ] = None
    missing: Annotated[Literal["refuse", "skip"], Option("rows without a file")] = "refuse"
    mpp: Annotated[
        float | None,
        Option(
            "µm/px of slides that state none, or of those behind STAMP's features", ge=0.05, le=20
        ),
    ] = None
    tiling: Annotated[Any, Option("what differs from the study's `tiling`")] = None
    types: Annotated[
        dict[str, SlideType] | None, Option("settings for each value of the `type` column")
    ] = None
    type_classifier: Annotated[
        str | None, Option("an encoder whose view of the thumbnails fills in blank types")
    ] = None
    regions: Annotated[Regions | None, Option("drawn tumour regions")] = None
    bags: Annotated[
        Literal["slide", "patient"] | None,
        Option("patient pools a patient's slides; by default slide, or as a Patho-Bench task says"),
    ] = None
    hidden: Annotated[
        list[str] | None, Option("classes that are only tested on, where they count as Other")
    ] = None
    subgroups: Annotated[
        list[str] | None, Option("columns by which the report divides the scores, such as sex")
    ] = None
    splits: Annotated[Any, Option("in place of the study's `splits`")] = None
    stains: Stains = None
    other_for: Annotated[
        str | None, Option("never test on this dataset; it shows the named one what Other is")
    ] = None
    external_for: Annotated[
        str | None, Option("never train on this dataset; test the named one's models on it")
    ] = None

    @property
    def serves(self) -> str | None:
        """The dataset whose models it is tested with, or adds to."""
        return self.external_for or self.other_for

    @property
    def classes_by_label(self) -> dict[str, str | int | None]:
        return {self.label_key(str(label)): to for label, to in (self.label_map or {}).items()}

    def label_key(self, label: str) -> str:
        """Folded, unless `label_map` gives its spellings different classes, as for AA and Aa."""
        return label if (folded := fold_label(label)) in self._case_sensitive else folded

    @cached_property
    def _case_sensitive(self) -> set[str]:
        pairs = {(fold_label(str(old)), str(to)) for old, to in (self.label_map or {}).items()}
        return {label for label, uses in Counter(old for old, _ in pairs).items() if uses > 1}

    @property
    def tables(self) -> list[Path]:
        return [self.labels, *filter(None, [self.slide_table])]

    def __post_init__(self) -> None:
        if (self.slides is None) == (self.features is None):
            raise Refusal("give either `slides` or `features`.")
        problems = Problems()
        for key, excluded in EXCLUDES.items():
            clashes = [f"`{other}`" for other in excluded if getattr(self, other) is not None]
            if clashes and getattr(self, key) is not None:
                problems.add(f"{some(clashes)} can have no effect beside `{key}`. Remove one.")
        if self.features and self.regions and self.regions.restrict:
            problems.add(
                "`regions.restrict` needs `slides`: ready-made features are tiled already."
            )
        if self.types and not self.columns.type:
            problems.add("`types` needs each slide's type. Name it with `columns: {type: ...}`.")
        if self.type_classifier and len(self.types or {}) < 2:
            problems.add("`type_classifier` needs at least two `types` to choose from.")
        if self.patient_pattern and self.columns.patient and not self.slide_table:
            problems.add("give either `patient_pattern` or `columns: {patient: ...}`.")
        try:
            re.compile(self.patient_pattern or "")
        except (re.error, OverflowError) as error:
            problems.add(f"patient_pattern is not a regular expression: {error}.")
        problems.refuse_if_any()
