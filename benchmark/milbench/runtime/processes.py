"""Ends the processes of a private Ray."""

import os
from contextlib import suppress

import psutil


def end_session(leader: int) -> None:
    """Kill all others in the session that this process began.

    Unlike its children or its group, that holds those whose parent has died, and Ray's workers,
    which have groups of their own.
    """
    while members := [p for p in psutil.process_iter() if _lives_in(p, leader)]:
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _lives_in(process: psutil.Process, session: int) -> bool:
    with suppress(psutil.Error, OSError):
        ours = os.getsid(process.pid) == session and process.pid != os.getpid()
        return ours and process.status() != psutil.STATUS_ZOMBIE
    return False
