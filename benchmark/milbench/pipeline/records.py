"""The files of a run, a search and a GAN, which are the record of them."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from milbench.search_space import SearchRecord
from milbench.storage import write_text

T = TypeVar("T")
RECORD, WEIGHTS, SCORES = "record.json", "weights.safetensors", "scores.safetensors"


@dataclass(frozen=True, kw_only=True)
class Record:
    """Written after the run's other files, so that it marks them as whole."""

    format: int = 1
    failure: str | None = None
    retry: bool = False
    """The failure may not recur, as a NaN loss would, so the next `run` tries again."""
    classes: list[str] = field(default_factory=list)
    model: str = ""
    options: dict[str, str] = field(default_factory=dict)
    probabilities: dict[str, list[float]] = field(default_factory=dict)
    history: dict[str, list[float]] = field(default_factory=dict)
    epoch: int | None = None
    node: str | None = None
    started: float = field(default_factory=time.time)
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class GanRecord:
    format: int = 1
    failure: str | None = "it has not been fitted yet."
    losses: dict[str, list[float]] = field(default_factory=dict)
    checks: dict[str, float] = field(default_factory=dict)
    finished: float = field(default_factory=time.time)


def write_record(folder: Path, record: Record | GanRecord) -> None:
    _write(folder / RECORD, record)


def read_record(folder: Path) -> Record | None:
    """None if the run has not finished."""
    return _read(folder / RECORD, Record)


def read_gan(folder: Path) -> GanRecord:
    return _read(folder / RECORD, GanRecord) or GanRecord()


def write_search(path: Path, record: SearchRecord) -> None:
    _write(path, record)


def read_search(path: Path) -> SearchRecord:
    return _read(path, SearchRecord) or SearchRecord()


def _write(path: Path, record: object) -> None:
    write_text(path, to_json(record).decode())


def _read(path: Path, kind: type[T]) -> T | None:
    """A damaged record counts as none, and so its work is done again."""
    try:
        return _ADAPTERS[kind].validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


_ADAPTERS: dict[type, TypeAdapter[Any]] = {
    kind: TypeAdapter(kind) for kind in (Record, GanRecord, SearchRecord)
}
