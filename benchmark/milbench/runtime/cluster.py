"""milbench's handle on Ray.

The Ray driver runs in a child process (`driver.py`). Ray takes its privacy settings from the
environment as it is imported, handles signals and prints freely; apart, none of that reaches
the user's program, and Ray ends when that program does, however it ends.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from milbench.errors import Halt, Refusal
from milbench.resources import Resources
from milbench.runtime import sharing
from milbench.runtime.jobs import full_disk
from milbench.runtime.privacy import NO_REPORTING, private_ray_environment
from milbench.runtime.processes import end_session
from milbench.runtime.work import (
    Failure,
    Kind,
    MakeWorker,
    Notice,
    Request,
    Runner,
    Setup,
)

# Ray puts its sockets some 70 characters below this folder, and a socket's path may have 103.
LONGEST_SCRATCH_PARENT = 16
FULL_BELOW_BYTES = 2**20


class Cluster(Runner):
    """Joins the Ray at `address`, or starts a private one, when first given work.

    The nodes of a joined one have to see `inputs`, and to write to `store` (by default, the
    log's folder). `announce` is told what `device: auto` chose.
    """

    def __init__(
        self,
        address: str | None,
        max_workers: int | None,
        log: Path,
        resources: Resources | None = None,
        store: Path | None = None,
        inputs: Sequence[Path] = (),
        tell: Callable[[str], None] = print,
        announce: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._announce = announce
        self._address, self._max_workers, self._log = address, max_workers, log
        self._resources, self._inputs, self._tell = resources or Resources(), inputs, tell
        self._store = (store or log.parent).absolute()
        self._token = self._store / f".{uuid.uuid4().hex}.part"
        self._driver: subprocess.Popen[bytes] | None = None
        self._device: str | None = None

    def close(self) -> None:
        if self._driver is not None:
            self._driver.communicate()  # closes its input, which is its cue to end
            end_session(self._driver.pid)  # if it was killed, it has ended nothing
            self._connection.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._driver = self._device = None
        self._token.unlink(missing_ok=True)

    def start(self) -> None:
        if self._driver is not None:
            return
        inputs = sharing.sample(self._inputs) if self._address else {}
        if self._address:
            self._token.touch()
        parent = tempfile.gettempdir()
        parent = parent if len(parent) <= LONGEST_SCRATCH_PARENT else "/tmp"
        self._scratch = Path(tempfile.mkdtemp(prefix="mb", dir=parent))
        setup = Setup(self._address, self._resources, self._token, inputs)
        (self._scratch / "setup").write_bytes(pickle.dumps(setup))
        environment = (
            os.environ | NO_REPORTING if self._address else private_ray_environment(self._scratch)
        )
        self._connection: Connection
        self._connection, theirs = Pipe()
        arguments = [str(theirs.fileno()), str(self._scratch)]
        with self._log.open("ab") as log, theirs:
            self._driver = subprocess.Popen(
                [sys.executable, "-Pum", "milbench.runtime.driver", *arguments],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for us, and we end Ray in order
            )

    def device(self) -> str:
        if self._device is None:
            self.start()
            try:
                self._device, announcement = self._receive()
            except RuntimeError as error:
                action = f"join Ray at {self._address}" if self._address else "start Ray"
                raise Refusal(f"cannot {action} ({error}). See {self._log}.") from None
            if announcement:
                self._announce(announcement)
        return str(self._device)

    def map[Job, Result](
        self,
        kind: Kind,
        make_worker: MakeWorker[Job, Result],
        jobs: Sequence[Job],
        workers_per_gpu: int = 0,
        cores_per_gpu_worker: int = 1,
        all_cores: bool = False,
    ) -> Iterator[tuple[int, Result | Failure]]:
        if not jobs:
            return
        self.device()
        pickled = [pickle.dumps(job) for job in jobs]
        sizing = (self._max_workers, workers_per_gpu, cores_per_gpu_worker, all_cores)
        with suppress(OSError):  # if the driver is gone, receiving says so
            self._connection.send(Request(kind, pickle.dumps(make_worker), pickled, *sizing))
        try:
            while reply := self._receive():
                yield reply[0], self._result(reply[1])
        except RuntimeError as error:
            raise Halt(
                f"Ray failed ({error}). See {self._log}, and run the same command again."
            ) from None

    def _result(self, pickled: bytes) -> Any:
        result = pickle.loads(pickled)
        if isinstance(result, Halt):
            raise result
        if isinstance(result, Failure):
            self._halt_if_full()  # some libraries crash on a full disk, or give another reason
        if self._address:
            sharing.refresh(self._store)
        return result

    def _receive(self) -> Any:
        """The driver's next answer. Raises RuntimeError if it has failed."""
        while True:
            try:
                self._connection.poll(None)  # under polars, Ctrl-C cannot break a plain recv
                reply = self._connection.recv()
            except EOFError, OSError:
                reply = RuntimeError("the Ray driver ended unexpectedly")
            if isinstance(reply, Exception):
                self._halt_if_full()
                raise reply
            if not isinstance(reply, Notice):
                return reply
            self._tell(reply.text)

    def _halt_if_full(self) -> None:
        disk = shutil.disk_usage(self._store)
        if disk.free < FULL_BELOW_BYTES < disk.total:  # some file systems report no sizes
            raise full_disk(f"{disk.free:,} bytes are left for {self._store}")
