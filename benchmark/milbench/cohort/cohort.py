"""A dataset's labelled slides, each with its patient and its file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from milbench.cohort import files
from milbench.cohort.dataset import Dataset
from milbench.cohort.hospitals import hospitals
from milbench.cohort.labels import class_names, fold_label
from milbench.cohort.listing import Listing, read_listing
from milbench.cohort.pathobench import Task, find_task
from milbench.cohort.patient_checks import possible_names
from milbench.cohort.patients import (
    check_one_label_each,
    extracted,
    in_one_spelling,
    people,
    shared_patients,
    with_patients,
)
from milbench.cohort.polarity import positive_of
from milbench.errors import Problems, Refusal, count, some, suggest

MAX_CLASSES = 1000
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
    rows = _with_files(listing, on_disk, dataset, problems, notices)
    others = listing.other_columns(rows, dataset.columns)
    with problems.gather():
        joined = f", joined to {dataset.labels.name}," if dataset.slide_table else ""
        rows = with_patients(rows, others, dataset, listing.table.path.name + joined, notices)
    if training is None or dataset.other_for:
        names, positive, hidden = class_names(rows["label"]), None, frozenset[str]()
        if not (dataset.other_for and names):
            with problems.gather():
                _check_classes(names, dataset)
                hidden = _hidden_classes(names, dataset)
                learned = {folded: name for folded, name in names.items() if name not in hidden}
                positive = _positive_class(learned, dataset, task)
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
    """Where one cohort does not name its patients: pairs of patients who may be one person."""
    if not (first.assumes_patients or second.assumes_patients):
        return []
    if not (first.possible_names and second.possible_names):
        return []
    pairs = first.possible_names().join(second.possible_names(), "name")
    present = pairs.filter(
        pl.col("patient_id").is_in(set(first.slides["patient_id"])),
        pl.col("patient_id_right").is_in(set(second.slides["patient_id"])),
    )
    return present.drop("name").unique().sort(pl.all()).rows()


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


def _with_files(
    listing: Listing, on_disk: files.Files, dataset: Dataset, problems: Problems, notices: list[str]
) -> pl.DataFrame:
    rows = listing.slides
    if spare := sorted(on_disk.keys() - listing.patients.keys()):
        notices.append(
            f"Not in the table, and not used: {count(len(spare), 'file')} ({some(spare, 5)})."
        )
    with problems.gather():
        files.check_one_each(on_disk, rows["slide_id"])
    has_file = pl.col("slide_id").is_in(list(on_disk))
    lacking = rows.filter(~has_file)
    skips = dataset.missing == "skip" and len(lacking) < len(rows)
    unread = {}
    if dataset.slides and len(lacking):
        unread = files.unread_slides(dataset.slides, lacking["slide_id"])
    if unread and skips:
        notices.append(
            f"Left out: {count(len(unread), 'slide')}. {files.not_read(unread.values())}"
        )
    elif unread:
        problems.add(
            f"{count(len(unread), 'slide')} cannot be used. {files.not_read(unread.values())} "
            "`missing: skip` leaves them out."
        )
    absent = lacking.filter(~pl.col("slide_id").is_in(list(unread)))["written", "row"].rows()
    named = some(f"{slide} (row {row})" for slide, row in absent)
    if absent and skips:
        notices.append(f"Left out for having no file: {count(len(absent), 'slide')}: {named}.")
    elif absent:
        series = any(on_disk[name][0].is_dir() for name in spare)
        problems.add(
            f"{listing.table.path.name} has {count(len(absent), 'row')} without a file in "
            f"{dataset.slides or dataset.features}: {named}. "
            + (f"Files without a row: {some(spare, 5)}. " if spare else "")
            + ("A folder of .dcm files is one slide. " if series else "")
            + ("Correct the ids" + ", or set `missing: skip`" * (len(absent) < len(rows)) + ".")
        )
    return rows.filter(has_file) if skips else rows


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


def _check_classes(names: dict[str, str], dataset: Dataset) -> None:
    if not 2 <= len(names) <= MAX_CLASSES:
        raise Refusal(
            f"{dataset.labels.name} must have from 2 to {MAX_CLASSES} classes, but has "
            f"{len(names)} ({some(names.values(), 5)}). Check `columns: {{label: ...}}`"
            + (" and `where`." if dataset.where else ".")
        )


def _hidden_classes(names: dict[str, str], dataset: Dataset) -> frozenset[str]:
    for name in dataset.hidden or ():
        if fold_label(name) not in names:
            raise Refusal(f"hidden: '{name}' is not a class. {suggest(name, names.values())}")
    hidden = frozenset(names[fold_label(name)] for name in dataset.hidden or ())
    if len(names) - len(hidden) < 2:
        raise Refusal("`hidden` must leave at least two classes.")
    return hidden


def _positive_class(names: dict[str, str], dataset: Dataset, task: Task | None) -> int | None:
    """Among the classes that are learned."""
    if dataset.positive is None:
        # A task's code 1 is its positive class, whatever the order of the names.
        coded = fold_label(task.names.get("1", "")) if task else ""
        coded = fold_label(str(dataset.classes_by_label.get(coded, coded)))
        if len(names) > 2:
            return None
        return list(names).index(coded) if coded in names else positive_of(list(names))
    if len(names) > 2:
        raise Refusal(f"`positive` needs two classes, but there are {len(names)}. Remove it.")
    if fold_label(dataset.positive) not in names:
        hint = suggest(dataset.positive, names.values())
        what = "a class that is learned" if dataset.hidden else "a label"
        raise Refusal(f"the positive class '{dataset.positive}' is not {what}. {hint}")
    return list(names).index(fold_label(dataset.positive))
