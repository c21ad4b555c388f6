"""Runs jobs inside a Ray worker, and decides how many such workers there are."""

import pickle
import socket
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from milbench.errors import describe
from milbench.runtime.work import Failure, Request, Seat

RETRIES = 2
Reply = Callable[[tuple[int, bytes]], None]


@dataclass(frozen=True)
class Sizing:
    workers: int
    cores: int = 1
    gpus: float = 0.0


def size_workers(request: Request) -> Sizing:
    """One worker per core; or, for work that can use them, a few per GPU."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cards = [node for node in nodes if node.get("GPU") and node.get("CPU")]
    cap = min(request.max_workers or len(request.jobs), len(request.jobs))
    if not (cards and request.workers_per_gpu):
        sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
        each = min(sizes) if request.all_cores else 1
        return Sizing(min(cap, sum(size // each for size in sizes)), each)
    seats = [min(node["CPU"], node["GPU"] * request.workers_per_gpu) for node in cards]
    cores = min(node["CPU"] // count for node, count in zip(cards, seats, strict=True))
    return Sizing(
        workers=max(1, min(cap, int(sum(seats)))),
        cores=int(min(cores, request.cores_per_gpu_worker)),
        gpus=10_000 // request.workers_per_gpu / 10_000,  # Ray counts in ten-thousandths
    )


class Host:
    """Holds one worker. A job that raises gives a Failure, and the next job is served."""

    def __init__(self, make_worker: bytes, sizing: Sizing) -> None:
        self._make_worker = make_worker
        node = f"{socket.gethostname()}/{ray.get_runtime_context().get_node_id()[:8]}"
        self._seat = Seat(node, "cuda" if sizing.gpus else "cpu", sizing.cores, sizing.gpus)
        self._worker: Callable[[Any], Any] | None = None

    def serve(self, job: bytes) -> bytes:
        try:
            if self._worker is None:
                self._worker = pickle.loads(self._make_worker)(self._seat)
            return pickle.dumps(self._worker(pickle.loads(job)))
        except Exception as error:  # noqa: BLE001 - one slide or run never stops the others
            traceback.print_exc()
            return pickle.dumps(Failure(describe(error)))


def died() -> bytes:
    reason = f"its process died {RETRIES + 1} times, from a crash or for lack of memory."
    return pickle.dumps(Failure(reason))
