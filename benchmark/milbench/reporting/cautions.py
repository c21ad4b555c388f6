"""What a reader should know about a dataset's models before trusting their ranking."""

from collections import Counter
from collections.abc import Iterator

import polars as pl

from milbench.analysis.learning import still_improving, worse_than_guessing
from milbench.errors import some
from milbench.reporting.dataset import DatasetView
from milbench.reporting.text import number

MOST_NAMED = 5


def cautions(view: DatasetView) -> Iterator[str]:
    if view.results.predictions.is_empty():
        return
    if not (worse := worse_than_guessing(view.results)).is_empty():
        lowest, highest = worse["log_loss"].sort()[[0, -1]]
        losses = " to ".join(dict.fromkeys(map(number, (lowest, highest))))
        yield (
            f"{view.name}: Worse than guessing the prevalence, with a log loss of {losses} against "
            f"{number(worse['guess'][0])}: {_names(view, worse)}. Do not read these outputs as "
            "probabilities, even where they rank slides well."
        )
    for (validated,), rows in still_improving(view.results).group_by(
        "validated", maintain_order=True
    ):
        yield (
            f"{view.name}: Still improving when training stopped, by the "
            f"{'validation' if validated else 'training'} loss: {_names(view, rows)}. "
            "More `epochs` may change the ranking."
        )


def _names(view: DatasetView, configurations: pl.DataFrame) -> str:
    """A model stands for its configurations, if all of them are meant."""
    every, meant = Counter(view.ranking["model"]), Counter(configurations["model"])
    names = (
        row["model"] if meant[row["model"]] == every[row["model"]] else view.name_of(row)
        for row in configurations.rows(named=True)
    )
    return some(dict.fromkeys(names), MOST_NAMED, "; ")
