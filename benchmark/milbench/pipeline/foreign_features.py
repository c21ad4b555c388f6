"""Refuses ready-made features that are another encoder's than those that a model learns from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from milbench.errors import Refusal, some
from milbench.features import layout, store
from milbench.storage import OutputFolder
from milbench.study.inventory import Source
from milbench.study.plan import Plan

Faults = Iterator[tuple[str, str]]
"""Slides, and how their features differ."""


def refuse_foreign_features(plan: Plan) -> None:
    """Of external sets, and of those that show what Other is. Call it once they are imported."""
    output = plan.study.output
    for name, dataset in plan.datasets.items():
        served = dataset.external_for or dataset.other_for
        if not (served and dataset.ready_made):
            continue
        if training := [s for s in plan.datasets[served].sources.values() if s.status == "ok"]:
            means = np.array([store.mean_tile(output.features(s.key)) for s in training])
            made_by = {s.shape.made_by for s in training if s.shape and s.shape.made_by}
            faults = [*by_recipe(dataset.sources, made_by)]
            faults += by_values(dataset.sources, output, *layout.fingerprint(means))
            refuse(faults, f"those of {served}", f"dataset {name}: ")


def by_recipe(sources: Mapping[str, Source], made_by: Iterable[str]) -> Faults:
    for name, source in sources.items():
        if made_by and source.shape and source.shape.made_by not in (None, *made_by):
            yield name, "their encoder, stain reference or tile scale is another"


def by_values(
    sources: Mapping[str, Source], output: OutputFolder, centre: Sequence[float], least: float
) -> Faults:
    """Most tools' files do not say which encoder made them."""
    for name, source in sources.items():
        if source.status == "ok" and source.shape and not source.shape.made_by:
            mean = store.mean_tile(output.features(source.key))
            if layout.likeness(mean, np.array(centre)) < least:
                yield name, "their means are unrelated to those of the training features"


def refuse(
    faults: Iterable[tuple[str, str]], expected: str = "the model's", where: str = ""
) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, reason in dict(faults).items():
        by_reason.setdefault(reason, []).append(name)
    if by_reason:
        raise Refusal(
            *(
                f"{where}the features of {some(names, 5)} are not like {expected}: {reason}. Make "
                "them as in training."
                for reason, names in by_reason.items()
            )
        )
