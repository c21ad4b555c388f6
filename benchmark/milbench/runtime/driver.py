"""The child process that holds the connection to Ray and serves `Cluster`'s requests."""

import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import ray

from milbench.errors import Halt, Refusal, describe
from milbench.runtime import pools
from milbench.runtime.allotment import allotted_cores, allotted_memory
from milbench.runtime.backlog import Backlog
from milbench.runtime.fleet import Fleet
from milbench.runtime.processes import end_session
from milbench.runtime.work import Request, Setup

# Only names and small results pass through Ray; features and weights go through files.
OBJECT_STORE_BYTES = 512 * 2**20


def main(connection: Connection, scratch: Path) -> None:
    setup: Setup = pickle.loads((scratch / "setup").read_bytes())
    threading.Thread(target=_end_with_parent, args=[scratch, setup.token], daemon=True).start()
    try:
        _connect(scratch, setup.address)
        fleet = Fleet(setup, connection.send)
        connection.send((fleet.device, fleet.announcement))
        while True:
            request = connection.recv()
            _serve(request, Backlog(len(request.jobs), connection.send), fleet, scratch)
            connection.send(None)
    except Exception as error:  # noqa: BLE001 - the parent reports it
        with suppress(OSError):  # the log's disk may be full
            traceback.print_exc()
        with suppress(OSError):
            known = isinstance(error, Halt | Refusal)
            connection.send(error if known else RuntimeError(describe(error)))
    connection.close()
    threading.Event().wait()


def _serve(request: Request, backlog: Backlog, fleet: Fleet, scratch: Path) -> None:
    if request.kind == "tasks":
        pools.run_tasks(request, backlog, fleet)
    elif request.kind == "actors":
        pools.Actors(request, backlog, fleet).run()
    else:
        from milbench.runtime.trials import run_trials  # Tune is slow to import

        run_trials(request, backlog, fleet, scratch)


def _connect(scratch: Path, address: str | None) -> None:
    if address:
        ray.init(address)
        return
    cores = allotted_cores()
    ray.init(
        "local",
        num_cpus=None if cores == os.cpu_count() else cores,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        _memory=allotted_memory(),
        _temp_dir=str(scratch),
    )


def _end_with_parent(scratch: Path, token: Path) -> None:
    """The parent closes our input when it is done, and so does the system if it is killed."""
    os.read(sys.stdin.fileno(), 1)
    # A private Ray's processes are ours and hold nothing to save. A joined one has none here.
    end_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):
        token.unlink()
    # The main thread may still be starting Ray. This ends it and what it has started, at once.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Path(sys.argv[2]))
