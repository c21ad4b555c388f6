"""Runs one job after another on a worker, wherever that is."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from milbench.errors import Halt, Poisoned, describe, disk_is_full, gpu_has_failed
from milbench.runtime.work import Failure, MakeWorker, Seat


class Server[Job, Result]:
    """Holds one worker. A job that raises gives a Failure, and the next job is served."""

    def __init__(
        self, make_worker: MakeWorker[Job, Result], seat: Seat, log: Callable[[str], object]
    ) -> None:
        self._make_worker, self._seat, self._log = make_worker, seat, log
        self._worker: Callable[[Job], Result] | None = None

    def __call__(self, job: Job) -> Result | Failure:
        try:
            with halting_on_full_disk():
                if self._worker is None:
                    self._worker = self._make_worker(self._seat)
                return self._worker(job)
        except Halt:
            raise
        except Exception as error:
            self._log(traceback.format_exc())
            if gpu_has_failed(error):
                raise Poisoned(f"the GPU failed ({describe(error)}).") from error
            return Failure(describe(error))


@contextmanager
def halting_on_full_disk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if disk_is_full(error) and not isinstance(error, Halt):
            raise full_disk(describe(error)) from error
        raise


def full_disk(detail: str) -> Halt:
    return Halt(
        f"the disk is full ({detail}). Free some space, or move the output folder to a larger "
        "disk, and run the same command again. What had finished is kept."
    )
