"""The methods section's sentences on cohorts and splits.

They are read from the splits themselves, which a variant inherits and a file may supply.
"""

from collections.abc import Iterator, Sequence

import polars as pl

from milbench.errors import count
from milbench.reporting.dataset import DatasetView
from milbench.reporting.text import listed


def cohort_sentences(views: Sequence[DatasetView]) -> Iterator[str]:
    splitting: dict[str, list[str]] = {}
    for view in views:
        dataset = view.results.dataset(view.name)
        if whole := dataset["subset_of"]:
            size = view.results.runs.select(pl.col("n_train").mean()).item()
            yield f"The dataset {view.name} was {whole} with {size:,.0f} training bags per split."
            continue
        yield _cohort(view)
        if source := dataset["external_for"]:
            yield f"It served only as an external test set, for the models trained on {source}."
        else:
            splitting.setdefault(_splits(view), []).append(view.name)
    for sentence, names in splitting.items():
        yield (
            f"For {listed(names)}, we used {sentence}."
            if len(views) > 1
            else f"We used {sentence}."
        )


def _cohort(view: DatasetView) -> str:
    results = view.results
    usable = results.slides.filter(status="ok").join(results.splits, "slide_id", "semi")
    cohort = results.cohort.join(usable, "slide_id", "semi")
    sizes = dict(cohort["label"].value_counts().rows())
    classes = ", ".join(
        f"{name}: {sizes[name]:,}"
        for name in dict.fromkeys([*view.classes, *sizes])
        if name in sizes
    )
    patients = count(cohort["patient_id"].n_unique(), "patient")
    sentence = (
        f"The dataset {view.name} had {count(len(cohort), 'slide')} of {patients} ({classes})"
    )
    if view.positive is not None:
        sentence += f", with {view.positive} as the positive class"
    if lost := len(results.cohort) - len(cohort):
        sentence += f"; {lost:,} more were left out"
    if hidden := sizes.keys() - view.classes:
        sentence += f". No model was trained on the slides of {listed(hidden)}"
    if cohort["bag"].n_unique() < len(cohort):
        sentence += ". A patient's slides formed one bag"
    return f"{sentence}."


def _splits(view: DatasetView) -> str:
    splits = view.results.splits.join(view.results.cohort, "slide_id")
    number, tested = splits["split"].n_unique(), splits.filter(part="test")
    times = tested.group_by("slide_id").len()["len"].unique().to_list()
    everyone = tested["slide_id"].n_unique() == splits["slide_id"].n_unique()
    if everyone and len(times) == 1 and number % times[0] == 0:
        text = f"{number // times[0]}-fold cross-validation"
        text += f", repeated {times[0]} times" * (times[0] > 1)
    else:
        size = f"{len(tested) / number:,.0f} test slides" + " on average" * (number > 1)
        text = f"{count(number, 'split')} with {size}"
    trained = splits.filter(part="train")
    by_site = (
        splits["site"].null_count() == 0
        and tested.join(trained, ["split", "site"], "semi").is_empty()
    )
    # Combined studies and single datasets may have schemes of their own.
    schemes = {v for k, v in view.results.settings.items() if "splits.scheme" in k}
    if schemes and schemes <= {"file", "column"}:
        text += ", as supplied with the data"
    elif schemes and schemes <= {"kfold", "holdout"} and not by_site:
        text += ", stratified by class"
    text += f", with no {'patient or site' if by_site else 'patient'} in both training and test"
    learning = splits.filter(pl.col("part") != "test").unique(["split", "patient_id"])
    if held := len(learning.filter(part="val")):
        text += (
            f", and set {held / len(learning):.0%} of the training patients aside for validation"
        )
    return text
