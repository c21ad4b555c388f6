"""Timing on a noisy machine: contenders take turns, and each one's best round counts."""

import contextlib
import importlib
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

OURS, PLAIN = "milbench", "plain"
CORES = len(os.sched_getaffinity(0))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Row:
    case: str
    unit: str
    rates: dict[str, float]
    """Work per second, by contender."""
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        ours = self.rates[OURS]
        others = [
            f"{ours / rate:.2f}× {name} ({_rounded(rate)})"
            for name, rate in self.rates.items()
            if name != OURS
        ]
        return f"{self.case}\n    " + "; ".join(
            [f"{_rounded(ours)} {self.unit}", *others, *self.notes]
        )


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_rows(module: str, function: str, folder: Path) -> None:
    multiprocessing.set_start_method("fork", force=True)  # what a DataLoader gets on Linux
    for row in getattr(importlib.import_module(module), function)(folder):
        print(row, flush=True)


def race(contenders: Mapping[str, Callable[[], float]], rounds: int = 3) -> dict[str, float]:
    """Each contender does some work and returns how much. The result is work per second."""
    best = dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            amount = work()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            best[name] = max(best[name], amount / (time.perf_counter() - started))
    return best


def product_rate(dtype: torch.dtype = torch.float32) -> float:
    """FLOP/s of large matrix products, by the faster of torch's two libraries for them."""
    side = 8192 if DEVICE == "cuda" else 1024
    a = torch.randn(side, side, device=DEVICE).to(dtype)
    image, kernel = a[None, :, None].permute(0, 3, 1, 2), a[:, :, None, None]

    def repeated(product: Callable[[], object]) -> Callable[[], float]:
        return lambda: len([product() for _ in range(8)]) * 2.0 * side**3

    products = {
        "matmul": repeated(lambda: a @ a),
        "convolution": repeated(lambda: functional.conv2d(image, kernel, dilation=2)),
    }
    return max(race(products).values())


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function in a fresh process, whose allocator and threads nothing else has touched."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def peak_memory(notes: list[str]) -> Iterator[None]:
    """Notes the most private memory that this process held. Mapped files are shared, not held."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            status = Path("/proc/self/status").read_text()
            peak = max(peak, int(status.partition("RssAnon:")[2].split()[0]))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        notes.append(f"peak {peak / 1024:,.0f} MiB")
