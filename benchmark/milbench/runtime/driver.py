"""The child process that holds the connection to Ray and serves `Cluster`'s requests."""

import os
import shutil
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import ray

from milbench.errors import describe
from milbench.runtime import pools, trials

# Only names and small results pass through Ray; features and weights go through files.
OBJECT_STORE_BYTES = 512 * 2**20


def main(connection: Connection, scratch: Path, address: str) -> None:
    threading.Thread(target=_end_with_parent, args=[scratch], daemon=True).start()
    try:
        _connect(scratch, address)
        connection.send("cuda" if ray.cluster_resources().get("GPU") else "cpu")
        while True:
            request = connection.recv()
            if request.kind == "trials":
                trials.run_trials(request, connection.send, scratch)
            else:
                pools.run_pool(request, connection.send)
            connection.send(None)
    except Exception as error:  # noqa: BLE001 - the parent reports it
        traceback.print_exc()
        with suppress(OSError):
            connection.send(describe(error))
    connection.close()
    threading.Event().wait()


def _connect(scratch: Path, address: str) -> None:
    if address:
        ray.init(address)
        return
    ray.init(
        "local",
        num_cpus=_allotted_cores(),
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        _temp_dir=str(scratch),
    )


def _allotted_cores() -> int | None:
    """Ray counts a container's limit by itself, but not the cores that SLURM or taskset grant."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return None if allowed == os.cpu_count() else allowed


def _end_with_parent(scratch: Path) -> None:
    """The parent closes our input when it is done, and so does the system if it is killed."""
    os.read(sys.stdin.fileno(), 1)
    # A private Ray's processes are ours and hold nothing to save. A joined one has none here.
    while started := [p for p in psutil.Process().children(recursive=True) if _is_alive(p)]:
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Path(sys.argv[2]), sys.argv[3])
