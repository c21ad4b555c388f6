"""A methods section to paste into a paper, from what the study did."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import polars as pl

from milbench.analysis.results import TUNED
from milbench.analysis.setups import Setup, setups_of
from milbench.analysis.summary import Analysis
from milbench.errors import count
from milbench.reporting.blocks import Prose, Section
from milbench.reporting.citations import PAPERS
from milbench.reporting.dataset import DatasetView
from milbench.reporting.methods_data import cohort_sentences
from milbench.reporting.methods_training import training_sentences
from milbench.reporting.text import listed, metric_title, settings_text

TESTS = {
    "corrected t": "the corrected resampled t-test",
    "bootstrap": "a percentile bootstrap over test patients",
    "patients": "a paired test on the variance between test patients",
    "patients and retraining": (
        "a paired test that adds the variance from retraining to that between test patients"
    ),
}
"""By the `method` of a summary or a comparison."""
LIBRARIES = {
    "python": "Python",
    "torch": "PyTorch",
    "numpy": "NumPy",
    "scipy": "SciPy",
    "scikit-learn": "scikit-learn",
}
FOR_SLIDES = {"timm": "timm", "openslide-python": "OpenSlide Python"}
POOLING = {"mean": "mean pooling", "max": "max pooling"}
DESCRIPTIONS = POOLING | {"probe": "logistic regression on the mean tile"}


class Citing:
    """Names a method with its paper, and keeps the list of references."""

    def __init__(self) -> None:
        self.references: set[str] = set()

    def __call__(self, label: str, names: Iterable[str], *details: str) -> str:
        papers = [PAPERS[name] for name in names if name in PAPERS]
        self.references |= {paper.full for paper in papers}
        notes = dict.fromkeys([*filter(None, details), *(paper.short for paper in papers)])
        return f"{label} ({'; '.join(notes)})" if notes else label


def methods(analysis: Analysis, views: Sequence[DatasetView]) -> Section | None:
    if not (setups := setups_of(analysis.results)):
        return None
    cite = Citing()
    paragraphs = [
        [*cohort_sentences(views), *_features(setups, cite)],
        [*_methods(setups, cite), *training_sentences(views)],
        [*_statistics(analysis, cite), _software(analysis.results.settings, setups)],
    ]
    prose = Prose("methods", [" ".join(each) for each in paragraphs], sorted(cite.references))
    text = "To paste into a paper. Add the sources of your data and of your encoder."
    return Section("Methods", text, [prose])


Setups = list[tuple[dict[str, str], Setup]]


def _features(setups: Setups, cite: Citing) -> Iterator[str]:
    users: dict[str, dict[str, None]] = {}
    for names, setup in setups:
        users.setdefault(_embedding(setup, cite), {})[names["dataset"]] = None
    datasets = {names["dataset"] for names, _ in setups}
    for sentence, own in users.items():
        where = "" if own.keys() == datasets else f"in {listed(own)}, "
        yield f"{(whole := where + sentence)[0].upper()}{whole[1:]}."
    if stains := dict.fromkeys(cite(s.stain, [s.stain]) for _, s in setups if s.stain):
        beside = any(s.encoder and not s.stain for _, s in setups)
        also = ", and also left as they were" * beside
        yield f"Stains were normalised with {listed(stains)}{also}."


def _embedding(setup: Setup, cite: Citing) -> str:
    features = f"{setup.width:,} features" if setup.width else "features"
    if setup.encoder is None:
        return f"each tile came as {features} that had been computed beforehand"
    sizes = listed(f"{size} pixels at {mpp:g} µm per pixel" for size, mpp in setup.tiles)
    encoder = cite(setup.encoder, [setup.encoder])
    if setup.simclr:
        encoder += f", trained with {cite('SimCLR', ['simclr'])}"
    return f"tiles{f' of {sizes}' * bool(sizes)} were embedded as {features} by {encoder}"


def _methods(setups: Setups, cite: Citing) -> Iterator[str]:
    models, augmentations = {}, {}
    for names, setup in setups:
        if names["model"].endswith(TUNED):
            continue
        label = names["model"]
        kind = DESCRIPTIONS.get(setup.model, "" if label.startswith(setup.model) else setup.model)
        models[label] = cite(label, [setup.model], kind)
        if setup.augmentations != ["none"]:
            label, (name, *steps) = names["augmentation"], setup.augmentations
            options = ", then ".join(steps) or settings_text(
                _given(setup.augmentation_options), " "
            )
            kind = "" if label.startswith(name) else name
            augmentations[label] = cite(label, setup.augmentations, kind, options)
    verb = "compared" if len(models) > 1 else "trained"
    yield f"We {verb} {count(len(models), 'model')}: {listed(models.values())}."
    if augmentations:
        plain = any(setup.augmentations == ["none"] for _, setup in setups)
        beside = ", and compared with no augmentation" * plain
        apart = " (one at a time)" * (len(augmentations) > 1)
        yield f"Training bags were augmented{apart} with {listed(augmentations.values())}{beside}."


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """A chain's steps are known by name, or in an old folder not at all."""
    return {name: value for name, value in options.items() if value != "None" and name != "steps"}


def _statistics(analysis: Analysis, cite: Citing) -> Iterator[str]:
    primary = analysis.results.primary

    def named(table: pl.DataFrame) -> str:
        own = table.filter(metric=primary).drop_nulls("ci_low")
        used = own["method"].drop_nulls().unique().sort() if "method" in own else ["corrected t"]
        return listed((cite(TESTS.get(name, name), [name]) for name in used), "or")

    many = any(len(classes) > 2 for classes in analysis.results.datasets["classes"])
    ranking = primary.endswith(("auc", "average_precision"))
    macro = ", taken for each class against the rest and averaged" * (many and ranking)
    yield (
        f"The primary metric was {metric_title(primary)}{macro}. It was computed on each test "
        "part and averaged over runs."
    )
    if intervals := named(analysis.summary):
        yield f"Its 95% intervals come from {intervals}."
    if tests := named(analysis.comparisons):
        by = "the same method" if tests == intervals else tests
        yield (
            f"Each configuration was compared with its baseline on the same splits by {by}, "
            "two-sided, with Holm's correction within each dataset."
        )
    yield "Intervals of sensitivity and specificity come from resampling the test patients."


def _software(settings: dict[str, str], setups: Setups) -> str:
    def version(name: str) -> str:
        """Where combined studies differ, the later one's setting has its name added."""
        own = (value for key, value in settings.items() if key.partition(" (")[0] == name)
        return listed(dict.fromkeys(own), "or")

    libraries = LIBRARIES | (FOR_SLIDES if any(setup.encoder for _, setup in setups) else {})
    used = (f"{title} {version(name)}" for name, title in libraries.items() if version(name))
    return f"The study ran in milbench {version('milbench')}, with {listed(used)}."
