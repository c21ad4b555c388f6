"""Runs jobs one after another in this process, for work too small to be worth starting Ray."""

import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from milbench.errors import Refusal
from milbench.runtime.allotment import allotted_cores
from milbench.runtime.cuda import announcement, try_gpu
from milbench.runtime.jobs import Server
from milbench.runtime.work import Failure, Kind, MakeWorker, Runner, Seat


class Local(Runner):
    """`device` is auto, cpu or cuda. The tracebacks of jobs that fail are added to `log`."""

    def __init__(
        self,
        device: str = "auto",
        log: Path | None = None,
        announce: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._device, self._log, self._announce = device, log, announce

    def device(self) -> str:
        if self._device == "cpu":
            return "cpu"
        gpu = try_gpu()
        if self._device == "auto":
            self._announce(announcement(gpu))
        elif not gpu.usable:
            raise Refusal(
                f"the device is cuda, but there is no GPU to use ({gpu.remark}). Set it to auto."
            )
        self._device = "cuda" if gpu.usable else "cpu"
        return self._device

    def map[Job, Result](
        self,
        kind: Kind,
        make_worker: MakeWorker[Job, Result],
        jobs: Sequence[Job],
        workers_per_gpu: int = 0,
        cores_per_gpu_worker: int = 1,
        all_cores: bool = False,
    ) -> Iterator[tuple[int, Result | Failure]]:
        node, cores = socket.gethostname(), allotted_cores()
        if jobs and workers_per_gpu and self.device() == "cuda":
            seat = Seat(node, "cuda", min(cores, cores_per_gpu_worker), gpu_share=1.0)
        else:
            seat = Seat(node, cores=cores if all_cores else 1)
        yield from enumerate(map(Server(make_worker, seat, self._add_to_log), jobs))

    def _add_to_log(self, text: str) -> None:
        if self._log is not None:
            with self._log.open("a") as log:
                log.write(text)
