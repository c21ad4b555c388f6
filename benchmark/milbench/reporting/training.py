"""The sections on how models were trained."""

from functools import partial
from itertools import batched
from typing import Any

import polars as pl

from milbench.analysis.decision import Decision
from milbench.analysis.results import CONFIGURATION
from milbench.analysis.setups import Setup, setups_of
from milbench.options import declared_options
from milbench.reporting import diagnostic_figures
from milbench.reporting.blocks import Plot, Section, Table
from milbench.reporting.dataset import DatasetView
from milbench.reporting.text import listed, settings_text
from milbench.training.settings import Training

ALWAYS_SHOWN = ("optimizer", "lr", "batch_size", "epochs", "standardize", "seeds")
NOT_OF_STEPS = ("standardize", "seeds", "class_weights", "other_from", "select_top", "select_above")
PANELS_PER_FIGURE, MOST_RUNS_DRAWN = 12, 10


def notable_settings(setup: Setup, solved: bool) -> dict[str, Any]:
    """The main ones, and the others where they do something."""
    declared = {**declared_options(Training), **declared_options(Decision)}
    given = setup.training | setup.decision
    given = {name: tuple(x) if isinstance(x, list) else x for name, x in given.items()}
    changed = [name for name in given if name in declared and given[name] != declared[name].old]
    names = dict.fromkeys([*ALWAYS_SHOWN, *changed])
    return {n: given[n] for n in names if not solved or n in NOT_OF_STEPS or n in setup.decision}


def settings(view: DatasetView) -> Section | None:
    setups = setups_of(view.results)
    if not setups or view.results.dataset(view.name)["external_for"]:
        return None
    by = [axis for axis in view.axes if axis in ("encoder", "model")]
    kinds: dict[tuple[str, ...], list[Setup]] = {}
    for names, setup in setups:
        kinds.setdefault(tuple(names[axis] for axis in by), []).append(setup)
    notable = {key: notable_settings(own[0], key[-1] in view.solved) for key, own in kinds.items()}
    stepped = [own for key, own in notable.items() if key[-1] not in view.solved]
    shared = {
        k: v
        for k, v in next(iter(stepped), {}).items()
        if all((k, v) in own.items() for own in stepped)
    }
    rows = []
    for key, own in kinds.items():
        solved = key[-1] in view.solved
        runs = view.results.runs.filter(**dict(zip(by, key, strict=True)))
        differing = {k: v for k, v in notable[key].items() if solved or k not in shared}
        rows.append(
            dict(zip(by, key, strict=True))
            | {"parameters": _span([size for setup in own for size in setup.parameters])}
            | {"epoch tested": "" if solved else _span(runs["epoch"].drop_nulls().to_list())}
            | {"options": settings_text({k: v for k, v in own[0].options.items() if v is not None})}
            | {
                "own training settings": "solved to convergence, " * solved
                + settings_text(differing)
            }
        )
    table = pl.DataFrame(rows)
    table = table.drop(column.name for column in table if not any(column))
    text = f"Trained with `{settings_text(shared)}`. " * bool(shared)
    if any(setup.training["members"] != 1 for _, setup in setups):
        text += "Parameters are those of one member. "
    everything = pl.DataFrame(
        [
            names | {"section": section, "setting": name, "value": str(value)}
            for names, setup in setups
            for section, values in {
                "model": setup.options | {"parameters": _span(setup.parameters).replace(",", "")},
                "training": setup.training,
                "decision": setup.decision,
                "augmentation": setup.augmentation_options,
            }.items()
            for name, value in values.items()
        ]
    )
    text += "The CSV file has every setting."
    return Section("Models and training", text, [Table("training", table, everything)])


def learning(view: DatasetView) -> Section | None:
    """A panel for each model, in its best configuration."""
    runs = view.results.runs.filter(status="ok").join(
        view.results.curves, "run_id", maintain_order="left"
    )
    lengths = pl.col("train_loss", "val_loss").list.len().fill_null(0)
    runs = runs.filter(pl.max_horizontal(lengths) > 0)
    if runs.is_empty():
        return None
    best = view.ranking.join(runs, CONFIGURATION, "semi", maintain_order="left")
    panels = {
        row["name"]: runs.filter(**{c: row[c] for c in CONFIGURATION})
        .sort("seed", maintain_order=True)
        .head(MOST_RUNS_DRAWN)
        for row in best.unique("model", keep="first", maintain_order=True).rows(named=True)
    }
    blocks: list[Table | Plot] = [
        Plot(
            "learning" + f"-{number}" * (number > 1),
            partial(diagnostic_figures.learning, dict(some)),
        )
        for number, some in enumerate(batched(panels.items(), PANELS_PER_FIGURE, strict=False), 1)
    ]
    text = (
        "A line per run"
        + f", for up to {MOST_RUNS_DRAWN} runs" * (view.ranking["n"] > MOST_RUNS_DRAWN).any()
    )
    text += ", in each model's best configuration" * (len(best) > len(panels))
    text += ". Each model has its own training loss."
    if not runs["val_loss"].list.len().sum():
        text += (
            " No patients were held out to give a validation loss; "
            "`splits: {validation: 0.2}` sets some aside."
        )
    elif not runs["n_val"].sum():
        text += " The validation loss is that of patients held out inside the training part."
    if view.solved:
        text += f" Solved without epochs: {listed(view.solved)}."
    return Section("Learning curves", text, blocks)


def _span(values: list[int]) -> str:
    return " to ".join(f"{n:,}" for n in sorted({min(values), max(values)})) if values else ""
