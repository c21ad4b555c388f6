"""Puts the results of several studies side by side."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from milbench.analysis.results import CONFIGURATION, Results


def combine(studies: Sequence[Results]) -> Results:
    """Datasets of one name merge only if their slides, labels and splits are the same too, since
    only then can their runs be paired. The first study decides the metric and the baselines."""
    combined = studies[0]
    for number, study in enumerate(studies[1:], 2):
        label = (
            study.name if [s.name for s in studies].count(study.name) == 1 else f"study {number}"
        )
        study = _without_clashes(combined, study, label)
        frames = {
            name: pl.concat([frame, study.frames[name]], how="diagonal_relaxed").unique(
                maintain_order=True
            )
            for name, frame in combined.frames.items()
        }
        differing = {k: v for k, v in study.settings.items() if combined.settings.get(k, v) != v}
        combined = replace(
            combined,
            **frames,  # type: ignore[arg-type]
            name=f"{combined.name} + {study.name}",
            notices=list(dict.fromkeys(combined.notices + study.notices)),
            settings=study.settings
            | combined.settings
            | {f"{k} ({label})": v for k, v in differing.items()},
        )
    return combined


def _without_clashes(earlier: Results, study: Results, label: str) -> Results:
    def apart(column: str, clashes: pl.Expr) -> pl.Expr:
        return pl.when(clashes).then(pl.col(column) + f" ({label})").otherwise(column).alias(column)

    def same(name: str, frame: str) -> bool:
        ours, theirs = (r.frames[frame].filter(dataset=name) for r in (earlier, study))
        return ours.sort(pl.all()).equals(theirs.sort(pl.all()))

    shared = set(earlier.datasets["dataset"]) & set(study.datasets["dataset"])
    unlike = [n for n in shared if not all(same(n, f) for f in ("datasets", "cohort", "splits"))]
    study = _changed(study, "dataset", apart("dataset", pl.col("dataset").is_in(unlike)))

    # Under one name, a configuration is the same only if its runs are. Then one copy is enough.
    place = [*CONFIGURATION, "split", "seed"]
    twins = study.runs.join(earlier.runs.select(*place, "run_id"), place)
    models = twins.filter(pl.col("run_id") != pl.col("run_id_right"))["model"].unique().to_list()
    study = _changed(study, "model", apart("model", pl.col("model").is_in(models)))
    repeated = study.runs.join(earlier.runs, place, "semi")["run_id"].to_list()
    study = study.only(~pl.col("run_id").is_in(repeated))
    return _changed(study, "run_id", pl.col("run_id") + f" ({label})")


def _changed(study: Results, column: str, new: pl.Expr) -> Results:
    frames = {name: f.with_columns(new) for name, f in study.frames.items() if column in f.columns}
    return replace(study, **frames)  # type: ignore[arg-type]
