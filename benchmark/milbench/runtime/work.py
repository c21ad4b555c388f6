"""What travels between milbench and its Ray workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Seat:
    """Where a worker runs, and what it may use there."""

    node: str
    device: str = "cpu"
    cores: int = 1
    gpu_share: float = 0.0


@dataclass(frozen=True)
class Failure:
    """A job raised, or its worker died every time it was tried."""

    reason: str


MakeWorker = Callable[[Seat], Callable[[Job], Result]]
"""Called once in a worker's process. What it returns is then called for each job."""


@dataclass(frozen=True)
class Request:
    """The worker and jobs are pickled, so that the Ray driver need not import what they do."""

    kind: Literal["tasks", "actors", "trials"]
    make_worker: bytes
    jobs: list[bytes]
    max_workers: int | None
    workers_per_gpu: int = 0
    cores_per_gpu_worker: int = 1
    all_cores: bool = False
    """Without a GPU, a worker takes a whole node: for jobs that are few and long."""
