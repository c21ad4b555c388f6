"""What travels between milbench and its Ray workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, Self

from milbench.resources import Resources

Kind = Literal["tasks", "actors", "trials"]


class Spread(Protocol):
    """Like `map`, on other nodes. The function and items are pickled; arrays return read-only."""

    def __call__[Job, Result](
        self, function: Callable[[Job], Result], items: Iterable[Job], /
    ) -> Iterator[Result]: ...


@dataclass(frozen=True)
class Seat:
    """Where a worker runs, and what it may use there."""

    node: str
    device: str = "cpu"
    cores: int = 1
    gpu_share: float = 0.0
    spread: Spread | None = None
    """Set for a GPU actor when nodes without a GPU have more cores to offer it than its own."""


@dataclass(frozen=True)
class Failure:
    """A job raised, or its worker died every time it was tried."""

    reason: str


type MakeWorker[Job, Result] = Callable[[Seat], Callable[[Job], Result]]
"""Called once in a worker's process. What it returns is then called for each job."""


class Runner(ABC):
    """Somewhere to run jobs: a `Cluster`, or this process (`Local`)."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:  # noqa: B027 - not every runner has something to start
        """Begin to get ready, without waiting."""

    def close(self) -> None:  # noqa: B027
        """End whatever was started. More work starts it again."""

    @abstractmethod
    def device(self) -> str:
        """Waits until ready, and says where work that can use a GPU will run: cuda or cpu."""

    @abstractmethod
    def map[Job, Result](
        self,
        kind: Kind,
        make_worker: MakeWorker[Job, Result],
        jobs: Sequence[Job],
        workers_per_gpu: int = 0,
        cores_per_gpu_worker: int = 1,
        all_cores: bool = False,
    ) -> Iterator[tuple[int, Result | Failure]]:
        """Each job's index and result, as they finish. Jobs start in the order given.

        Tasks make their worker for each job. Actors, and Ray Tune's trials, keep theirs.
        Raises `Halt` if a job does, or if the disk is full.
        """


@dataclass(frozen=True)
class Request:
    """The worker and jobs are pickled, so that the Ray driver need not import what they do."""

    kind: Kind
    make_worker: bytes
    jobs: list[bytes]
    max_workers: int | None
    workers_per_gpu: int = 0
    cores_per_gpu_worker: int = 1
    all_cores: bool = False
    """Without a GPU, a worker takes a whole node: for jobs that are few and long."""


@dataclass(frozen=True)
class Setup:
    """What the Ray driver is told as it starts."""

    address: str | None
    resources: Resources
    token: Path
    """A fresh name in the output folder. Nodes show that they share the folder by reading it."""
    inputs: dict[str, int]
    """Files that every node has to see, and their sizes."""


@dataclass(frozen=True)
class Notice:
    """Something that the Ray driver has to tell the user."""

    text: str
