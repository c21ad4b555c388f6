"""What a reader should know about a dataset's models before trusting their ranking."""

from collections.abc import Iterator

import polars as pl

from milbench.analysis.learning import still_improving, worse_than_guessing
from milbench.errors import some
from milbench.reporting.dataset import DatasetView

MOST_NAMED = 5


def cautions(view: DatasetView) -> Iterator[str]:
    if view.results.predictions.is_empty():
        return
    if worse := worse_than_guessing(view.results).rows(named=True):
        scores = (f"{view.name_of(row)} ({row['log_loss']:.3f})" for row in worse)
        yield (
            f"{view.name}: Worse than guessing the prevalence, which has a log loss of "
            f"{worse[0]['guess']:.3f}: {some(scores, MOST_NAMED, '; ')}. Do not read these "
            "models' outputs as probabilities, even where they rank slides well."
        )
    improving = still_improving(view.results)
    for validated, loss in ((True, "validation"), (False, "training")):
        if rows := improving.filter(pl.col("validated") == validated).rows(named=True):
            names = some(map(view.name_of, rows), MOST_NAMED, "; ")
            yield (
                f"{view.name}: Still improving when training stopped, by the {loss} loss: {names}. "
                "More `epochs` may change the ranking."
            )
