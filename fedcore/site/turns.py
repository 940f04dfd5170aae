"""Lets workers that would overfill a machine's cores take turns on them, a second or so at a time.

torch's threads wait for each other by spinning, and in oneDNN's bfloat16 kernels no setting stops that. So two workers
on the same cores are far slower at once than one after the other. Fewer threads would help too, but change the
results' last bits.

The workers share a semaphore that is made of file locks. Each lock is a seat, and there are as many as workers fit on
the cores. A worker first locks the queue's file, so one that has just left a seat cannot take it again ahead of others.
"""

import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Self

from fedcore.core.files import cache_folder, json_digest

BRIEF = 0.05  # seconds. A task that is done within this needs no seat.
TURN = 1.0  # seconds for which a worker keeps its seat
PATIENCE = 10.0  # seconds that it waits for a seat, whose holder may be stopped or in one long computation
POLL = 0.005  # seconds
WITHOUT_A_SEAT = 60.0  # seconds for which a worker does without, once it has waited in vain


class Turns:
    def __init__(self, folder: Path, seats: int) -> None:
        self._folder, self._seats = folder, [f"seat-{number}" for number in range(seats)]
        self._seat: IO[bytes] | None = None
        self._due = self._excused_until = 0.0

    @classmethod
    def of_this_process(cls) -> Self | None:
        """The turns of the workers on this process's cores. None for a single thread, which never spins."""
        cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
        asked = os.environ.get("OMP_NUM_THREADS", "")
        threads = min(int(asked), len(cores)) if asked.isdecimal() else len(cores)
        if threads < 2:
            return None
        return cls(cache_folder() / "turns" / json_digest([socket.gethostname(), cores])[:16], len(cores) // threads)

    @contextmanager
    def during_a_task(self) -> Iterator[Callable[[], None]]:
        """Yields a function for the task to call now and then. It returns when the task may go on."""
        self._due = time.monotonic() + BRIEF
        try:
            yield self._take_turn
        finally:
            self._leave()

    def _take_turn(self) -> None:
        if time.monotonic() < max(self._due, self._excused_until):
            return
        self._leave()
        deadline = time.monotonic() + PATIENCE
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._locked(["queue"], deadline):
                self._seat = self._locked(self._seats, deadline)
        except OSError:  # it has waited in vain, or cannot write there
            self._excused_until = time.monotonic() + WITHOUT_A_SEAT
        self._due = time.monotonic() + TURN

    def _leave(self) -> None:
        if self._seat:
            fcntl.flock(self._seat, fcntl.LOCK_UN)  # a child that a user's DataLoader has forked would keep it
            self._seat.close()
        self._seat = None

    def _locked(self, names: Sequence[str], deadline: float) -> IO[bytes]:
        """Waits for the lock on any of these files, which lasts until the file is closed."""
        while time.monotonic() < deadline:
            for name in names:
                file = (self._folder / name).open("ab")
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    file.close()
                else:
                    return file
            time.sleep(POLL)
        raise TimeoutError
