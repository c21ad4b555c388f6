"""The sentences that open the report."""

import polars as pl

from milbench.analysis.summary import SIGNIFICANCE, changed_entries
from milbench.analysis.variance import detectable_difference
from milbench.errors import count, some
from milbench.reporting.dataset import DatasetView
from milbench.reporting.effects import about, effects_over_settings, tied_with_best
from milbench.reporting.text import interval, number, p_value
from milbench.training.classification import lower_is_better


def findings(view: DatasetView) -> list[str]:
    ranked = view.ranking.drop_nulls("mean")
    if ranked.is_empty():
        reasons = some(view.results.runs["reason"].drop_nulls().unique(maintain_order=True), 2)
        return [f"No run has a defined {view.metric_title}: {reasons}"]
    best, others = ranked.row(0, named=True), ranked[1:]
    spread = "" if best["ci_low"] is None else f"95% interval {interval(best)}, "
    score = f"{view.metric_title} of {number(best['mean'])} ({spread}{count(best['n'], 'run')})"
    sentences = [f"{best['name']} has {'a' if others.is_empty() else 'the best'} mean {score}."]
    if not others.is_empty():
        sentences += [*_rivals(others), *_ties(view), *_main_effects(view), *_effects(view)]
    undefined = view.results.runs.filter(pl.col(view.metric).is_null(), status="ok")
    if not undefined.is_empty():
        sentences.append(
            f"{view.metric_title} is undefined in {count(len(undefined), 'run')}, which no mean "
            "includes, because a test part lacks a class "
            f"({some(undefined['split'].unique().sort(), 5)})."
        )
    return sentences


def _rivals(others: pl.DataFrame) -> list[str]:
    partial = others.filter(~pl.col("complete"))["name"]
    untestable = others.filter("complete", pl.col("p_all_pairs").is_null())["name"]
    tested = others.filter("complete", pl.col("p_all_pairs").is_not_null())
    close, sentences = tested.filter(~pl.col("behind"))["name"], []
    if len(close) == len(others) > 1:
        sentences.append(
            f"None of the other {len(others)} configurations can be told apart from it."
        )
    elif len(close):
        sentences.append(f"It cannot be told apart from {some(close, 5, '; ')}.")
    if behind := len(tested) - len(close):
        sentences.append(f"It is clearly ahead of {count(behind, 'other configuration')}.")
    if len(untestable):
        sentences.append(
            f"Its lead over {some(untestable, 5, '; ')} cannot be tested, because it never varies."
        )
    if len(partial):
        sentences.append(
            f"Ranked last, for lacking scores on some splits: {some(partial, 5, '; ')}."
        )
    return sentences


def _ties(view: DatasetView) -> list[str]:
    tied, sentences = tied_with_best(view), []
    if len(equal := tied.filter(pl.col("p_equivalent") < SIGNIFICANCE)["name"]):
        sentences.append(
            f"Within {view.results.margin:g}, it is equivalent to {some(equal, 3, '; ')}."
        )
    if len(rest := tied.drop_nulls("patients_needed")):
        name, patients, splits = rest.select("name", "patients_needed", "splits_needed").row(0)
        instead = f", or {about(splits)} splits," if splits else ""
        sentences.append(
            f"It would take {about(patients)} patients{instead} to settle the tie with {name}."
        )
    return sentences


def _main_effects(view: DatasetView) -> list[str]:
    """Models are left to the leaderboard. The question here is what helps all of them."""
    tests = effects_over_settings(view).filter(pl.col("axis") != "model").drop_nulls("p")
    sentences = []
    for (axis,), own in tests.group_by("axis", maintain_order=True):
        first = own.sort("p", maintain_order=True).row(0, named=True)
        clear = len(own.filter(pl.col("p_holm") < SIGNIFICANCE))
        gained = (first["difference"] > 0) != lower_is_better(view.metric)
        verb = ("beats" if gained else "loses to") if clear else "cannot be told apart from"
        kind = "" if axis == "tuning" else f"the {axis} "
        rest = f", and {clear - 1} more can be told from it" if clear > 1 else ""
        rest += ", nor can any other" * (not clear and len(own) > 1)
        sentences.append(
            f"Averaged over {first['settings']} settings, {kind}{first['entry']} {verb} "
            f"{first['baseline']} ({number(first['difference'], '+')}, 95% interval "
            f"{interval(first, '+')}, corrected p {p_value(first['p_holm'])}){rest}."
        )
    return sentences


def _effects(view: DatasetView) -> list[str]:
    tests = view.comparisons.drop_nulls("p")
    if tests.is_empty():
        return []
    clear = tests.filter(pl.col("p_holm") < SIGNIFICANCE).with_columns(*changed_entries())
    gained = (pl.col("difference") > 0) != lower_is_better(view.metric)
    verb = pl.when(gained).then(pl.lit("beats")).otherwise(pl.lit("loses to"))
    kinds = clear.group_by("entry", verb.alias("verb"), "baseline", maintain_order=True).len()
    said = [f"{a} {does} {b} in {count(n, 'setting')}" for a, does, b, n in kinds.rows()]
    total = count(len(tests), "paired comparison")
    sentences = [
        f"Of {total} with a baseline, {len(clear) or 'none'} can be told from chance"
        + (f": {some(said, 5, '; ')}." if said else ".")
    ]
    smallest = detectable_difference(tests)
    if smallest and smallest >= 1 and not view.metric.endswith("log_loss"):
        sentences.append("The study is too small to show a difference of any size.")
    elif smallest:
        sentences.append(
            f"A true difference below about {smallest:.3f} could well go unnoticed in a study of "
            "this size, even before correcting for the number of comparisons."
        )
    return sentences
