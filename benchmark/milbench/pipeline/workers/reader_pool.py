"""Processes that read tiles for a GPU, into memory that they share with its worker.

Threads would take turns at Python's lock, with each other and with the one that feeds the card.
"""

import mmap
import os
import subprocess
import sys
import tempfile
import uuid
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import cv2
import numpy as np

from milbench.errors import SlideError, describe
from milbench.pipeline.workers.reading import Corner, Part, ReadSettings, TileReader

PART_BYTES = 3 * 2**20  # 16 tiles of 256 px
PARTS_AHEAD = 3


class ReaderPool:
    """Its processes end when it is closed, or when this process ends."""

    def __init__(self, processes: int) -> None:
        self._count = processes
        self._resources = ExitStack()
        self._connections: list[Connection] = []
        self._start()

    def read(self, path: Path, settings: ReadSettings, corners: np.ndarray) -> Generator[Part]:
        """In order. A part's pixels are overwritten once the next is asked for."""
        if not self._connections:
            self._start()
        side = settings[0].size
        step = max(1, PART_BYTES // (3 * side**2))
        shape = PARTS_AHEAD * self._count, step, side, side, 3
        if os.fstat(self._memory).st_size < np.prod(shape):
            os.ftruncate(self._memory, int(np.prod(shape)))
        slots, slide = _mapped(self._memory, shape), (uuid.uuid4().hex, path, settings, shape)

        def order(start: int, slot: int) -> tuple[int, int]:
            own = corners[start : start + step]
            self._connections[slot % self._count].send((slide, slot, own))
            return slot, len(own)

        orders = map(order, range(0, len(corners), step), cycle(range(len(slots))))
        try:
            ahead = deque(islice(orders, len(slots)))
            while ahead:
                slot, count = ahead.popleft()
                if isinstance(reply := self._connections[slot % self._count].recv(), str):
                    raise SlideError(reply)
                yield slots[slot, :count], reply
                ahead.extend(islice(orders, 1))
        except BaseException as error:
            self.close()  # others are still reading this slide
            if isinstance(error, EOFError | ConnectionError):
                raise SlideError(f"a process that read {path.name} has crashed.") from error
            raise

    def close(self) -> None:
        self._resources.close()
        self._connections = []

    def _start(self) -> None:
        if hasattr(os, "memfd_create"):  # unlike /dev/shm, it is not small in a container
            self._memory = os.memfd_create("tiles")
            self._resources.callback(os.close, self._memory)
        else:
            self._memory = self._resources.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
        # Not `multiprocessing`, which would run the user's script again in each.
        own = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        for _ in range(self._count):
            ours, theirs = Pipe()
            with theirs:
                files = theirs.fileno(), self._memory
                command = [sys.executable, "-Pm", __name__, *map(str, files)]
                process = subprocess.Popen(command, pass_fds=files, env=os.environ | own)
            self._resources.enter_context(process)
            self._resources.callback(process.kill)
            self._connections.append(self._resources.enter_context(ours))


def _mapped(file: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(mmap.mmap(file, int(np.prod(shape))), np.uint8).reshape(shape)


def _serve(connection: Connection, memory: int) -> None:
    """Answers each order with the corners of corrupt tiles, or with why it failed."""
    cv2.setNumThreads(1)
    opened, resources, damaged = None, ExitStack(), list[Corner]()
    while True:
        (reading, path, (tiles, rough, stain), shape), slot, corners = connection.recv()
        try:
            if reading != opened:
                resources.close()
                reader = resources.enter_context(TileReader(path, tiles, rough, stain, damaged))
                opened, slots = reading, _mapped(memory, shape)
            reader.fill(corners, slots[slot, : len(corners)])
        except Exception as error:  # noqa: BLE001 - the worker reports it
            connection.send(describe(error))
        else:
            connection.send(damaged)
            damaged.clear()


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
