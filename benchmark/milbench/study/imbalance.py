"""Which models meet imbalanced classes with nothing to make up for them."""

from collections.abc import Iterator

from milbench.cohort.imbalance import REMEDY, imbalance
from milbench.errors import some
from milbench.study.prepared import Prepared
from milbench.study.schema import Study, Trained


def imbalance_notices(study: Study, datasets: dict[str, Prepared]) -> Iterator[str]:
    exposed = [model.label for model in study.models if not _makes_up_for_it(model.value)]
    if not exposed or all(each.value.name == "balancing" for each in study.augmentations):
        return
    who = "Models" if len(exposed) == len(study.models) else f"Some models ({some(exposed, 5)})"
    for name, dataset in datasets.items():
        if found := imbalance(_trained_labels(dataset)):
            yield (
                f"{name}: {found} {who} will tend to miss the rare class. To weigh the classes "
                f"equally, set `{REMEDY}`."
            )


def _makes_up_for_it(model: Trained) -> bool:
    training = model.training
    return training.class_weights or training.balanced_sampling or model.decision.thresholds


def _trained_labels(dataset: Prepared) -> list[str]:
    """Of the bags that some split trains or validates on."""
    trained = {s for parts in dataset.splits.values() for s, at in parts.items() if at != "test"}
    return [
        dataset.classes[dataset.labels[slides[0]]]
        for slides in dataset.bags.values()
        if slides[0] in trained
    ]
