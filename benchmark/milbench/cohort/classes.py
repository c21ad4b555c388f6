"""Which of a dataset's classes are learned, and which is the positive one."""

from milbench.cohort.dataset import Dataset
from milbench.cohort.labels import fold_label
from milbench.cohort.pathobench import Task
from milbench.cohort.polarity import positive_of
from milbench.errors import Refusal, some, suggest

MAX_CLASSES = 1000


def check_classes(names: dict[str, str], dataset: Dataset) -> None:
    if not 2 <= len(names) <= MAX_CLASSES:
        raise Refusal(
            f"{dataset.labels.name} must have from 2 to {MAX_CLASSES} classes, but has "
            f"{len(names)} ({some(names.values(), 5)}). Check `columns: {{label: ...}}`"
            + (" and `where`." if dataset.where else ".")
        )


def hidden_classes(names: dict[str, str], dataset: Dataset) -> frozenset[str]:
    for name in dataset.hidden or ():
        if fold_label(name) not in names:
            raise Refusal(f"hidden: '{name}' is not a class. {suggest(name, names.values())}")
    hidden = frozenset(names[fold_label(name)] for name in dataset.hidden or ())
    if len(names) - len(hidden) < 2:
        raise Refusal("`hidden` must leave at least two classes.")
    return hidden


def positive_class(names: dict[str, str], dataset: Dataset, task: Task | None) -> int | None:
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
