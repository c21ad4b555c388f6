"""The files of a run, a search and a GAN, which are the record of them."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from milbench.analysis.decision import Decision, Judge
from milbench.search_space import SearchRecord
from milbench.storage import intact, sealed

Scores = list[list[float]]
"""Each member's score for each class, and last for Other if that is trained."""
RECORD, WEIGHTS, SCORES = "record.json", "weights.safetensors", "scores.safetensors"


@dataclass(frozen=True, kw_only=True)
class Record:
    """Written after the run's other files, so that it marks them as whole."""

    format: int = 1
    failure: str | None = None
    retry: bool = False
    """The failure may not recur, as a NaN loss would, so the next `run` tries again."""
    classes: list[str] = field(default_factory=list)
    width: int = 0
    members: int = 1
    positive: int = 1
    """The class that the model was told to look for."""
    files: list[str] = field(default_factory=list)
    """Those that lie beside it."""
    test: dict[str, Scores] = field(default_factory=dict)
    validation: list[tuple[int, Scores]] = field(default_factory=list)
    """Labels and scores, from the kept epoch. Decisions are fitted on these."""
    history: dict[str, list[float]] = field(default_factory=dict)
    """Where milbench decides the epochs, `val_loss` is the pilot's."""
    epoch: int | None = None
    lr: float | None = None
    precision: str = "float32"
    """Of its training steps."""
    node: str | None = None
    started: float = field(default_factory=time.time)
    seconds: float = 0.0

    def judge(self, decision: Decision) -> Judge:
        labels = np.array([label for label, _ in self.validation], int)
        scores = np.array([own for _, own in self.validation] or np.empty((0, self.members, 0)))
        return Judge(decision, len(self.classes), scores, labels)


@dataclass(frozen=True, kw_only=True)
class GanRecord:
    format: int = 1
    failure: str | None = "it has not been fitted yet."
    losses: dict[str, list[float]] = field(default_factory=dict)
    checks: dict[str, float] = field(default_factory=dict)
    finished: float = field(default_factory=time.time)


@dataclass(frozen=True)
class MapRecord:
    method: str
    places: dict[str, list[float]]
    """Each slide's, in a plane."""
    centre: list[float]
    least_likeness: float
    """Features whose mean correlates less with `centre` are another encoder's."""
    format: int = 1


def write_map(path: Path, record: MapRecord) -> None:
    _write(path, record)


def read_map(path: Path) -> MapRecord | None:
    return _read(path, MapRecord)


def write_record(folder: Path, record: Record | GanRecord) -> None:
    _write(folder / RECORD, record)


def read_record(folder: Path) -> Record | None:
    """None if the run has not finished."""
    return _read(folder / RECORD, Record)


def is_waiting(folder: Path) -> bool:
    """Whether a run has yet to be done, or to be done again."""
    record = read_record(folder)
    if record is None or record.failure:
        return record is None or record.retry
    return not all(intact(folder / name) for name in record.files)


def read_gan(folder: Path) -> GanRecord:
    return _read(folder / RECORD, GanRecord) or GanRecord()


def write_search(path: Path, record: SearchRecord) -> None:
    _write(path, record)


def read_search(path: Path) -> SearchRecord:
    return _read(path, SearchRecord) or SearchRecord()


def _write(path: Path, record: object) -> None:
    with sealed(path) as temporary:
        temporary.write_bytes(to_json(record))


def _read[T](path: Path, kind: type[T]) -> T | None:
    """A damaged record counts as none, and so its work is done again."""
    try:
        return _ADAPTERS[kind].validate_json(path.read_bytes()) if intact(path) else None
    except (FileNotFoundError, ValidationError):
        return None


_ADAPTERS: dict[type, TypeAdapter[Any]] = {
    kind: TypeAdapter(kind) for kind in (Record, GanRecord, MapRecord, SearchRecord)
}
