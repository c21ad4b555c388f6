"""When classes differ so much in size that training should make up for it."""

from collections import Counter
from collections.abc import Iterable

LEAST_RATIO = 3
REMEDY = "training: {class_weights: true}"


def imbalance(labels: Iterable[str]) -> str | None:
    """A sentence, if the commonest of these labels far outnumbers the rarest."""
    sizes = sorted(Counter(labels).items(), key=lambda item: (item[1], item[0]))
    if not sizes or sizes[-1][1] < LEAST_RATIO * sizes[0][1]:
        return None
    (rare, few), (common, many) = sizes[0], sizes[-1]
    return f"The classes are imbalanced: '{common}' outnumbers '{rare}' {many / few:.1f} to 1."
