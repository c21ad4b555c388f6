"""What a configuration was made of, as the report describes it."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from milbench.analysis.results import CONFIGURATION, Results

IS_TUNED = "tuned"
"""Stands for the value of an option that a search chose."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Methods go by their own names here, whatever their aliases."""

    model: str
    options: dict[str, Any]
    parameters: list[int]
    """Of one member. A search may have given the splits different sizes."""
    width: int | None
    """Of a tile's features."""
    training: dict[str, Any]
    decision: dict[str, Any]
    augmentations: list[str]
    """One, or `chain` and its steps."""
    augmentation_options: dict[str, Any]
    encoder: str | None
    """None if the features came ready-made."""
    simclr: bool
    stain: str | None
    tiles: list[tuple[int, float]]
    """Each size in pixels, with its µm per pixel."""

    def as_json(self) -> str:
        return json.dumps(asdict(self))


def setups_of(results: Results) -> list[tuple[dict[str, str], Setup]]:
    """With each configuration's names. Results from the first release's MLflow runs have none."""
    rows = results.setups.unique(CONFIGURATION, keep="first", maintain_order=True)
    return [(row, Setup(**json.loads(row.pop("setup")))) for row in rows.rows(named=True)]
