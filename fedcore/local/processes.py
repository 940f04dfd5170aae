"""Child processes that are restarted when they die, and that never outlive their parent.

They share a process group with a shell that waits on a pipe from the parent. However the parent ends, even by kill -9,
the pipe closes and the shell kills the group.
"""

import json
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fedcore.core.errors import FedcoreError, InputError

MAX_DEATHS = 5  # of one program with no progress in between
START_UP = 10.0  # seconds. A program that exits by itself sooner than this could not start.
OPEN_FILES, OPEN_FILES_PER_SITE = 64, 4  # that the broker needs at least
TICK = 0.1
FULL, ROOMY = 16 * 2**20, 64 * 2**20  # free bytes: below the first the broker is paused, until there are the second


class ProgramError(FedcoreError):
    """A program keeps dying."""

    def __init__(self, message: str, program: str, last_message: str) -> None:
        super().__init__(message)
        self.program, self.last_message = program, last_message


@dataclass(frozen=True)
class Program:
    name: str
    command: Sequence[str | Path]
    environment: Mapping[str, str] = field(default_factory=dict)


class Processes:
    def __init__(self, logs: Path, inherited: Sequence[int] = (), is_long_running: bool = False) -> None:
        """Children hold the `inherited` descriptors, so that a lock on one lasts until they have all exited.

        With `is_long_running`, `revive` gives up only on a program that cannot start at all.
        """
        self._logs, self._inherited, self._is_long_running = logs, inherited, is_long_running
        self._deaths: dict[str, int] = {}
        self._started: dict[str, float] = {}
        self._logged_before: dict[str, int] = {}  # bytes, by earlier starts
        self.programs: dict[str, Program] = {}
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._logs.mkdir(parents=True, exist_ok=True)
        self._guardian = subprocess.Popen(
            ["/bin/sh", "-c", "read line; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.running.values():
            process.terminate()
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline and any(process.poll() is None for process in self.running.values()):
            time.sleep(0.02)
        for process in self.running.values():
            process.kill()
            process.wait()
        self._guardian.communicate()

    def start(self, program: Program) -> None:
        self.programs[program.name], self._started[program.name] = program, time.monotonic()
        with self._log(program.name).open("ab") as log:
            self._logged_before[program.name] = log.tell()
            self.running[program.name] = subprocess.Popen(
                program.command,
                env={**os.environ, **program.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._guardian.pid,
                pass_fds=self._inherited,
            )

    def kill(self, name: str) -> None:
        """Kills a program, which stays down until it is started again."""
        process = self.running.pop(name)
        process.kill()
        process.wait()

    def revive(self, say: Callable[[str], None]) -> None:
        """Restarts each program that has died. Raises ProgramError for one that keeps dying."""
        for name, process in self.running.items():
            if (status := process.poll()) is None:
                continue
            could_start = status < 0 or status > 128 or time.monotonic() - self._started[name] > START_UP
            self._deaths[name] = 0 if self._is_long_running and could_start else self._deaths.get(name, 0) + 1
            how = _how_it_ended(status)
            if self._deaths[name] >= MAX_DEATHS:
                memory = " That often means too little memory: lower train.batchSize." * (status == -signal.SIGKILL)
                said = _last_message(self._log(name), self._logged_before[name]) if status > 0 else ""
                cause = f" It said: {said}\n" if said else " "
                message = f"{name} {how}, {MAX_DEATHS} times in a row.{memory}{cause}See {self._log(name)}."
                raise ProgramError(message, name, said)
            say(f"{name} {how}. Starting it again.")
            self.start(self.programs[name])

    def note_progress(self) -> None:
        self._deaths.clear()

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"


def ensure_open_files(sites: int) -> None:
    """Raises the limit on open files, which the children inherit, as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = OPEN_FILES + OPEN_FILES_PER_SITE * sites
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise InputError(
            f"This shell allows {hard} open files, and a run at {sites} sites needs at least {needed}. "
            f'Raise "ulimit -n", in a new shell if this one refuses, or use fewer sites.'
        )
    if soft != resource.RLIM_INFINITY and soft < 4 * needed:
        wanted = 4 * needed if hard == resource.RLIM_INFINITY else min(4 * needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _how_it_ended(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    return f"was stopped by {signal.Signals(-status).name if -status in set(signal.Signals) else f'signal {-status}'}"


def _last_message(log: Path, start: int) -> str:
    """Returns the log line that best says why a program ended: nats-server's fatal error, or else the last."""
    with log.open("rb") as stream:
        stream.seek(max(start, log.stat().st_size - 2**15))
        lines = [line.strip() for line in stream.read().decode(errors="replace").splitlines() if line.strip()]
    for line in reversed(lines):
        if "[FTL] " in line or line.startswith("panic: "):
            return line.rpartition("[FTL] ")[2][:300]
    try:
        record = json.loads(lines[-1])
        return str(record.get("exception") or record["event"]).splitlines()[-1][:300]
    except (ValueError, LookupError, AttributeError):
        return lines[-1][:300] if lines else ""
