"""How numbers and names are written, in the report and in the terminal."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl
from markupsafe import Markup

from milbench.analysis.results import AXES
from milbench.training.classification import BY_PATIENT

UNDEFINED = "undefined"
TITLES = {"auc": "AUC", "macro_f1": "macro F1"}


def metric_title(metric: str) -> str:
    if metric.startswith(BY_PATIENT):
        return f"{metric_title(metric.removeprefix(BY_PATIENT))} by patient"
    if metric.startswith("f1_"):
        return f"F1 of {metric.removeprefix('f1_')}"
    return TITLES.get(
        metric,
        metric.replace("_", " ").replace("other auc", "AUC of other").replace("other", "Other"),
    )


def number(value: float | None, sign: str = "") -> str:
    return UNDEFINED if value is None else f"{round(value, 3) + 0.0:{sign}.3f}".replace("-", "−")


def mean_and_sd(row: Mapping[str, Any]) -> str:
    return number(row["mean"]) + ("" if row["sd"] is None else f" ± {row['sd']:.3f}")


def interval(row: Mapping[str, Any], sign: str = "") -> str:
    if row["ci_low"] is None:
        return UNDEFINED
    return f"{number(row['ci_low'], sign)} to {number(row['ci_high'], sign)}"


def p_value(p: float | None) -> str:
    return "<0.001" if p is not None and p < 0.001 else number(p)


def varying(frame: pl.DataFrame, columns: Sequence[str] = AXES) -> list[str]:
    """The columns that it takes to tell these configurations apart, and always the model."""
    return [name for name in columns if name == "model" or frame[name].n_unique() > 1]


def name_of(row: Mapping[str, Any], columns: Sequence[str]) -> str:
    plain = {"augmentation": "no augmentation", "stain": "unnormalised"}
    return " · ".join(plain.get(c, row[c]) if row[c] == "none" else row[c] for c in columns)


def listed(items: Iterable[str], word: str = "and") -> str:
    *others, last = list(items) or [""]
    return f"{', '.join(others)} {word} {last}" if others else last


def value_text(value: object) -> str:
    """As in a study file. An option that is not set is left to milbench."""
    text = str(value)
    return {"None": "automatic", "True": "true", "False": "false"}.get(text, text)


def settings_text(settings: Mapping[str, Any], between: str = ": ") -> str:
    return ", ".join(f"{name}{between}{value_text(value)}" for name, value in settings.items())


def with_code(text: str) -> Markup:
    """As HTML, with what a message has between backticks as code. Those within a word stay."""
    pieces = re.split(r"(?<![^\s(])`([^`]+)`(?![^\s.,;:)'])", text)
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if odd % 2 else piece
        for odd, piece in enumerate(pieces)
    )
