"""The methods section's sentences on how models were trained."""

from collections.abc import Iterator, Sequence
from typing import Any

from milbench.analysis.results import TUNED
from milbench.analysis.setups import IS_TUNED, Setup, setups_of
from milbench.errors import count
from milbench.reporting.dataset import DatasetView
from milbench.reporting.text import listed, metric_title, settings_text, value_text
from milbench.reporting.training import notable_settings

AUTOMATIC_LENGTH = (
    "for as long as minimised the log loss of a pilot run on a held-out fifth of the training "
    "patients, which also set the temperature of the predictions"
)
"""Completes "were trained with Adam (…) …" where a study states no `epochs`."""
AUTOMATIC_TEST = "a running average of the weights was tested"
OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD with Nesterov momentum"}
SWITCHES = {
    "standardize": "features standardised by the training part",
    "class_weights": "the loss weighted by inverse class frequency",
    "balanced_sampling": "classes drawn equally often",
}
RATES = "<rates>"
"""Stands for the learning rates, so that models which differ in no more share a sentence."""
IN_WORDS = {"optimizer", "lr", "batch_size", "epochs", "patience", "seeds", *SWITCHES}


def training_sentences(views: Sequence[DatasetView]) -> Iterator[str]:
    """One for each way in which some models were trained."""
    trained = [view for view in views if not view.results.dataset(view.name)["external_for"]]
    ways: dict[str, list[tuple[str, str, object]]] = {}
    tuned: dict[str, None] = {}
    for view in trained:
        validated = bool(view.results.runs["n_val"].sum())
        for names, setup in setups_of(view.results):
            if names["model"].endswith(TUNED):
                own = setup.options | setup.training | setup.augmentation_options
                tuned |= {name: None for name, value in own.items() if value == IS_TUNED}
                continue
            way = _way(setup, names["model"] in view.solved, validated)
            ways.setdefault(way, []).append((names["model"], view.name, setup.training["lr"]))
    for way, uses in ways.items():
        models, datasets, _ = (dict.fromkeys(each) for each in zip(*uses, strict=True))
        where = f" on {listed(datasets)}" * (len(datasets) < len(trained))
        several = len(models) > 1
        who = f"The {'models' if several else 'model'} {listed(models)}"
        who = "All models" if several and len(ways) == 1 else who
        yield f"{who}{where} {'were' if several else 'was'} {way.replace(RATES, _rates(uses))}."
    if tuned:
        settings = trained[0].results.settings
        yield (
            f"For the entries marked as tuned, Optuna chose {listed(tuned)} in each split, from "
            f"{settings['search.trials']} trials, by {metric_title(settings['search.objective'])} "
            "on its validation part."
        )


def _rates(uses: list[tuple[str, str, object]]) -> str:
    """The commonest learning rate, and then those of the other models."""
    users: dict[str, dict[str, None]] = {}
    for model, _, rate in uses:
        users.setdefault(value_text(rate), {})[model] = None
    usual, *others = sorted(users, key=lambda rate: -len(users[rate]))
    return ", or ".join([usual, *(f"{rate} for {listed(users[rate])}" for rate in others)])


def _way(setup: Setup, solved: bool, validated: bool) -> str:
    training, notable = setup.training, notable_settings(setup, solved)
    others = {k: v for k, v in notable.items() if k in training and k not in IN_WORDS}
    if solved:
        text = "solved to convergence" + f" ({settings_text(others, ' ')})" * bool(others)
    else:
        steps = {"batch size": training["batch_size"]} | others | {"learning rate": RATES}
        optimizer = f"{OPTIMIZERS[training['optimizer']]} ({settings_text(steps, ' ')})"
        text = f"trained with {optimizer} {_length(training)}"
    if switches := [words for name, words in SWITCHES.items() if notable.get(name)]:
        text += f", with {listed(switches)}"
    if training["seeds"] > 1:
        text += f", from {training['seeds']} seeds per split"
    if training["epochs"] is None and not solved:
        text += f"; {AUTOMATIC_TEST}"
    if training["epochs"] is not None and not solved:
        kept = "the epoch of the lowest validation loss" if validated else "the last epoch"
        text += f"; {kept} was tested"
    if decision := {name: value for name, value in notable.items() if name in setup.decision}:
        text += f"; predictions were made with the settings {settings_text(decision, ' ')}"
    return text


def _length(training: dict[str, Any]) -> str:
    if training["epochs"] is None:
        return AUTOMATIC_LENGTH
    epochs, patience = count(training["epochs"], "epoch"), training["patience"]
    return f"for up to {epochs} with a patience of {patience}" if patience else f"for {epochs}"
