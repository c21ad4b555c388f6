"""A command's hold on an output folder, and on Ray."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from milbench.errors import Refusal
from milbench.pipeline.heartbeat import ended_well, heartbeat
from milbench.pipeline.terminal import Terminal
from milbench.resources import Resources
from milbench.runtime.cluster import Cluster
from milbench.runtime.jobs import halting_on_full_disk
from milbench.storage import OutputFolder

PART = f".{'[0-9a-f]' * 32}.part"
LEFTOVERS = (PART, f"store/**/{PART}", "store/**/.tmp??????")  # the last are safetensors' own


@contextmanager
def at_work(
    output: OutputFolder,
    inputs: Sequence[Path],
    resources: Resources,
    address: str | None,
    workers: int | None,
    terminal: Terminal,
) -> Iterator[Cluster]:
    """`inputs` are the files that every node has to see."""
    if workers is not None and workers < 1:
        raise Refusal("workers must be at least 1.")
    with halting_on_full_disk(), _held(output):
        if not ended_well(output):
            _remove_parts(output)
        try:
            with (
                heartbeat(output, terminal),
                halting_on_full_disk(),
                Cluster(
                    address,
                    workers,
                    output.log,
                    resources,
                    output.store,
                    inputs,
                    terminal.say,
                    terminal.say,
                ) as cluster,
            ):
                yield cluster
        except BaseException:
            _remove_parts(output)
            raise


@contextmanager
def _held(output: OutputFolder) -> Iterator[None]:
    output.store.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(output.store / "run.lock").acquire(blocking=False)
    except Timeout:
        raise Refusal(
            f"another milbench is at work in {output.root}. Wait for it to end."
        ) from None
    with lock:
        yield


def _remove_parts(output: OutputFolder) -> None:
    """Remove what killed writers left. Whoever else writes here holds one of the two locks."""
    with FileLock(output.store / "publish.lock"):
        for part in [part for pattern in LEFTOVERS for part in output.root.glob(pattern)]:
            part.unlink(missing_ok=True)
