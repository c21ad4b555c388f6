"""How numbers and names are written, in the report and in the terminal."""

from typing import Any

UNDEFINED = "undefined"
METRIC_TITLES = {
    "auc": "AUC",
    "balanced_accuracy": "balanced accuracy",
    "accuracy": "accuracy",
    "macro_f1": "macro F1",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
}


def mean_and_sd(row: dict[str, Any] | None) -> str:
    if row is None or row["mean"] is None:
        return UNDEFINED
    return f"{row['mean']:.3f}" + ("" if row["sd"] is None else f" ± {row['sd']:.3f}")
