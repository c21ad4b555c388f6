"""The files of a run and of a search, which are the record of them."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from milbench.search_space import SearchRecord
from milbench.storage import write_text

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


_JSON, _SEARCH_JSON = TypeAdapter(Record), TypeAdapter(SearchRecord)


def write_record(folder: Path, record: Record) -> None:
    write_text(folder / RECORD, _JSON.dump_json(record).decode())


def read_record(folder: Path) -> Record | None:
    """None if the run has not finished, or its record is damaged."""
    try:
        return _JSON.validate_json((folder / RECORD).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def write_search(path: Path, record: SearchRecord) -> None:
    write_text(path, _SEARCH_JSON.dump_json(record).decode())


def read_search(path: Path) -> SearchRecord:
    """Empty if the search has not begun, or its record is damaged."""
    try:
        return _SEARCH_JSON.validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return SearchRecord()
