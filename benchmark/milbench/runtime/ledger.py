"""What is to be in MLflow, and how a store is brought to hold just that."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from milbench.storage import content_key
from milbench.storage.ownership import OWNER_TAG

ENTRY_TAG, PARENT_TAG = "milbench.entry", "mlflow.parentRunId"
LONGEST_NAME = 250


@dataclass(frozen=True)
class Tracked:
    """One MLflow run."""

    name: str
    params: dict[str, str]
    metrics: dict[str, float]
    started: float
    seconds: float
    curves: dict[str, list[float]] = field(default_factory=dict)
    failure: str | None = None
    children: Sequence[Tracked] = ()

    @property
    def identity(self) -> str:
        figures = {name: f"{value:.9f}" for name, value in self.metrics.items()}
        return content_key(self.name, self.params, figures, self.failure)

    @property
    def status(self) -> str:
        return "FAILED" if self.failure else "FINISHED"

    @property
    def span(self) -> tuple[int, int]:
        """Its start and end, in milliseconds."""
        return int(self.started * 1000), int((self.started + self.seconds) * 1000)

    def points(self) -> Iterator[tuple[str, float, int]]:
        """Each metric's name, value and step."""
        for name, value in self.metrics.items():
            yield metric_key(name), value, 0
        for name, curve in self.curves.items():
            for epoch, value in enumerate(curve, 1):
                yield name, value, epoch


@dataclass(frozen=True)
class Entered:
    """A run that is in the store already."""

    run_id: str
    parent: str | None
    deleted: bool
    whole: bool


class Ledger(Protocol):
    """One experiment of a tracking store."""

    def entered(self, owner: str) -> dict[str, Entered]:
        """An output folder's runs, by identity."""

    def create(self, tracked: Tracked, tags: dict[str, str]) -> str: ...
    def fill(self, run_id: str, tracked: Tracked) -> None: ...
    def set_parent(self, run_id: str, parent: str) -> None: ...
    def set_deleted(self, run_id: str, deleted: bool) -> None: ...


def reconcile(ledger: Ledger, owner: str, parents: Sequence[Tracked]) -> list[str]:
    """Add what is new, finish what was cut short, and bin the rest. Returns the parents' ids."""
    earlier = ledger.entered(owner)

    def put(tracked: Tracked, parent: str | None) -> str:
        if (run := earlier.pop(identity := tracked.identity, None)) is None:
            tags = {OWNER_TAG: owner, ENTRY_TAG: identity}
            tags |= {PARENT_TAG: parent} if parent else {}
            tags |= {"mlflow.note.content": tracked.failure} if tracked.failure else {}
            run = Entered(ledger.create(tracked, tags), parent, deleted=False, whole=False)
        if run.deleted:
            ledger.set_deleted(run.run_id, False)
        if parent and run.parent != parent:
            ledger.set_parent(run.run_id, parent)
        if not run.whole:
            ledger.fill(run.run_id, tracked)
        for child in tracked.children:
            put(child, run.run_id)
        return run.run_id

    run_ids = [put(parent, None) for parent in parents]
    for stale in earlier.values():
        if not stale.deleted:
            ledger.set_deleted(stale.run_id, True)
    return run_ids


def metric_key(name: str) -> str:
    """MLflow allows few characters here, and a class's name may hold any."""
    return re.sub(r"[^\w \-]", lambda match: f"_{ord(match[0]):x}_", name)[-LONGEST_NAME:]
