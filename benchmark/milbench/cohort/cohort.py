"""A dataset's labelled slides, each with its patient and its file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from milbench.cohort import files
from milbench.cohort.classes import check_classes, hidden_classes, positive_class
from milbench.cohort.dataset import Dataset
from milbench.cohort.hospitals import hospitals
from milbench.cohort.labels import class_names, fold_label
from milbench.cohort.listing import Listing, read_listing
from milbench.cohort.matching import with_files
from milbench.cohort.pathobench import find_task
from milbench.cohort.patient_checks import possible_names
from milbench.cohort.patients import (
    check_one_label_each,
    extracted,
    in_one_spelling,
    people,
    shared_patients,
    with_patients,
)
from milbench.cohort.tables import mapped
from milbench.errors import Problems, Refusal, count, some

NAME_PATIENTS = "name each dataset's patients with `columns: {patient: ...}`, which may be `none`."


@dataclass(frozen=True)
class Cohort:
    slides: pl.DataFrame
    """slide_id, patient_id, label (an index into `classes`) and site, sorted by slide_id"""
    files: dict[str, Path]
    classes: list[str]
    positive: int | None
    """An index into `learned`, if there are two of those."""
    left_out: frozenset[str]
    """Slides that the table lists, but that are unwanted or lack a label or a file."""
    notices: list[str]
    column: Callable[[str], dict[str, str]] = lambda _: {}
    """Each slide's cell in any column of the label table."""
    patient_bags: bool = False
    """Whether all slides of a patient form one bag."""
    hidden: frozenset[str] = frozenset()
    """The classes that are only tested on."""
    hospitals: dict[str, str] = field(default_factory=dict)
    """Of the slides for which the table or a barcode shows one, whatever `columns.site` says."""
    listed_patients: frozenset[str] = frozenset()
    """The folded names of all in the table, also of those whose slides are left out."""
    assumes_patients: bool = False
    """Whether some slides count as a patient each only because nothing says otherwise."""
    possible_names: Callable[[], pl.DataFrame] | None = None
    """Each `name` by which another dataset may know a `patient_id`."""

    @property
    def learned(self) -> list[str]:
        return [name for name in self.classes if name not in self.hidden]

    def named(self) -> pl.DataFrame:
        """`slides`, with each label as its class's name."""
        return self.slides.with_columns(
            pl.col("label").replace_strict(dict(enumerate(self.classes)))
        )


def load_cohort(dataset: Dataset, training: Cohort | None = None) -> Cohort:
    """`training` may share no patient with it, and gives an external set its classes."""
    problems, notices = Problems(), list[str]()
    with problems.gather():
        on_disk = _files(dataset)
    with problems.gather():
        task = find_task(dataset.labels)
        listing = read_listing(dataset, task, problems, notices)
    problems.refuse_if_any()

    renames = files.matching_names(listing.patients, on_disk)
    listing = listing.renamed(renames)
    on_disk = {renames.get(name, name): paths for name, paths in on_disk.items()}
    listing.check_header(on_disk)
    rows = with_files(listing, on_disk, dataset, problems, notices)
    others = listing.other_columns(rows, dataset.columns)
    with problems.gather():
        joined = f", joined to {dataset.labels.name}," if dataset.slide_table else ""
        rows = with_patients(rows, others, dataset, listing.table.path.name + joined, notices)
    if training is None or dataset.other_for:
        names, positive, hidden = class_names(rows["label"]), None, frozenset[str]()
        if not (dataset.other_for and names):
            with problems.gather():
                check_classes(names, dataset)
                hidden = hidden_classes(names, dataset)
                learned = {folded: name for folded, name in names.items() if name not in hidden}
                positive = positive_class(learned, dataset, task)
    else:
        names, positive, hidden = class_names(training.classes), training.positive, training.hidden
        if foreign := sorted(set(rows.filter(~pl.col("folded").is_in(list(names)))["label"])):
            problems.add(f"its training set has no class {some(foreign)}. Use its labels.")
    if training:
        _check_apart(rows, training, problems)
    problems.refuse_if_any()

    rows = rows.with_columns(hospital=hospitals(rows, listing.table, others))
    rows = rows.with_columns(in_one_spelling("hospital"))
    if not dataset.columns.site:
        rows = rows.with_columns(site="hospital")

    index = {folded: number for number, folded in enumerate(names)}
    slides = rows.sort("slide_id").select(
        "slide_id", "patient_id", pl.col("folded").replace_strict(index).alias("label"), "site"
    )
    if by_patient := dataset.bags == "patient" or bool(
        task and task.by_patient and not dataset.bags
    ):
        check_one_label_each(slides)
    paths = {name: on_disk[name][0] for name in slides["slide_id"]}

    def column(name: str) -> dict[str, str]:
        return {slide: cell for slide, cell in listing.column(name).items() if slide in paths}

    cohort = Cohort(
        slides,
        paths,
        list(names.values()),
        positive,
        frozenset(listing.patients.keys() - paths.keys()),
        notices,
        column,
        by_patient,
        hidden,
        dict(rows.drop_nulls("hospital")["slide_id", "hospital"].rows()),
        _listed_patients(listing, dataset),
        rows["assumed"].any(),
        lambda: possible_names(rows, others),
    )
    if training:
        _check_slides_apart(cohort, training)
    return cohort


def possibly_shared(first: Cohort, second: Cohort) -> list[tuple[str, str]]:
    """Pairs of patients who may be one person, by what the tables say besides their ids."""
    if not (first.possible_names and second.possible_names):
        return []
    pairs = first.possible_names().join(second.possible_names(), "name")
    if not (first.assumes_patients or second.assumes_patients):
        # Both say who their patients are, but may have taken them from different columns.
        pairs = pairs.filter(
            (pl.col("likely") & (mapped("patient_id_right", fold_label) == pl.col("name")))
            | (pl.col("likely_right") & (mapped("patient_id", fold_label) == pl.col("name")))
        )
    present = pairs.select("patient_id", "patient_id_right").filter(
        pl.col("patient_id").is_in(set(first.slides["patient_id"])),
        pl.col("patient_id_right").is_in(set(second.slides["patient_id"])),
    )
    return present.unique().sort(pl.all()).rows()


def _listed_patients(listing: Listing, dataset: Dataset) -> frozenset[str]:
    rows = pl.DataFrame(
        list(listing.patients.items()),
        dict.fromkeys(("slide_id", "patient_id"), pl.String),
        orient="row",
    )
    own = extracted(dataset.patient_pattern) if dataset.patient_pattern else pl.col("patient_id")
    return frozenset(
        people(rows.with_columns(patient_id=own.fill_null(pl.col("slide_id"))))["name"]
    )


def _files(dataset: Dataset) -> files.Files:
    if dataset.slides:
        return files.slide_files(dataset.slides)
    assert dataset.features is not None
    return files.feature_files(dataset.features, dataset.tables)


def _check_apart(rows: pl.DataFrame, training: Cohort, problems: Problems) -> None:
    if shared := shared_patients(rows, training.slides):
        problems.add(
            f"it shares {count(len(shared), 'patient')} with its training set: {some(shared)}. "
            "Remove them; or, if they are other people with the same ids, change the ids."
        )


def _check_slides_apart(cohort: Cohort, training: Cohort) -> None:
    trained = {path.resolve() for path in training.files.values()}
    if same := [slide for slide, path in cohort.files.items() if path.resolve() in trained]:
        raise Refusal(
            f"it shares {count(len(same), 'slide')} with its training set, as identical files: "
            f"{some(same, 5)}. Remove them from one table."
        )
    if pairs := possibly_shared(cohort, training):
        raise Refusal(
            "it may share slides or patients with its training set, for their ids or another "
            f"column agree: {some((f'{a} and {b}' for a, b in pairs), 5)}. Remove them; or, if "
            f"they are other people, {NAME_PATIENTS}"
        )
