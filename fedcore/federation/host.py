"""Runs tasks for one site, and keeps what the site must not lose: each run's frozen files, and its latest reply."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import structlog

from fedcore.bus.codec import Encoded, MalformedError, decode, encode, pack, unpack
from fedcore.bus.messages import Assignment
from fedcore.bus.subjects import token
from fedcore.bus.values import Value
from fedcore.data.dataset import MANIFEST, Dataset, freeze, scan
from fedcore.data.manifest import Progress
from fedcore.errors import FedcoreError, InputError
from fedcore.federation.board import Board
from fedcore.federation.cache import Cache
from fedcore.federation.gate import Gate, Policy
from fedcore.federation.site import Pool, PoolPrecision, Site, seeded
from fedcore.federation.state import State
from fedcore.federation.tasks import task_named
from fedcore.files import write_whole

MOST_CRASHES = 3
RUNS_IN_MEMORY = 4

log = structlog.get_logger()


class PoolSettings(Value):
    precision: PoolPrecision = "bfloat16"


class SiteSettings(Value):
    name: str
    datasets: dict[str, Path]
    state: Path
    cache: Path
    policy: Policy = Policy()
    pool: PoolSettings | None = None

    def run_folder(self, run: str) -> Path:
        return self.state / token(run)


class Host:
    def __init__(self, settings: SiteSettings) -> None:
        self.gate, self.datasets = Gate(settings.policy), sorted(settings.datasets)
        self._settings = settings
        self._pool = Pool(Board(settings.cache), settings.pool.precision) if settings.pool else None
        self._recent: dict[str, tuple[Dataset, dict[str, Any]]] = {}  # by run, the latest last

    def is_past(self, assignment: Assignment) -> bool:
        """Has this site already answered a later task of the run?"""
        return any(int(kept.name.partition("-")[0]) > assignment.order for kept in self._outbox(assignment.run))

    @contextmanager
    def attempt(self, assignment: Assignment) -> Iterator[None]:
        """Leaves a mark on disk that only a crash does not remove, and gives up a task that has left too many."""
        marks = self._settings.run_folder(assignment.run) / "attempts"
        try:
            crashes = len(list(marks.glob(f"{assignment.order}-*")))
            if crashes >= MOST_CRASHES:
                raise FedcoreError(
                    f"This task crashed its worker {crashes} times, and was given up. "
                    "That often means too little memory: lower train.batchSize or model.imageSize."
                )
            write_whole(marks / f"{assignment.order}-{crashes}", b"")
            yield
        finally:
            shutil.rmtree(marks, ignore_errors=True)

    def answer(self, assignment: Assignment, parameters: Encoded, progress: Progress) -> Encoded:
        """Blocks while it computes. A task that comes again is answered from the outbox, not computed twice."""
        kind = task_named(assignment.task)
        asked = encode([assignment.step, assignment.task, parameters.digest]).digest
        kept = self._settings.run_folder(assignment.run) / "outbox" / f"{assignment.order}-{asked}"
        try:
            reply = unpack(kind.reply_type(), kept.read_bytes())
        except (OSError, MalformedError):  # absent, or cut short by a power failure
            reply = self.gate.answer(decode(kind, parameters), self._site(assignment, progress))
            closed = [other for other in self._outbox(assignment.run) if other != kept]
            write_whole(kept, pack(reply))
            log.info("computed", site=self._settings.name, run=assignment.run, step=assignment.step)
            for other in closed:
                other.unlink()
        if (encoded := encode(reply)).size > assignment.most_bytes:
            raise FedcoreError(f"Its reply has {encoded.size:,} bytes, and its task allows {assignment.most_bytes:,}.")
        return encoded

    def untidy_runs(self) -> list[str]:
        return sorted({path.parent.name for path in self._settings.state.glob("*/*") if path.name != MANIFEST})

    def tidy(self, run: str) -> None:
        """After a run's end, only its list of files is worth keeping."""
        self._recent.pop(run, None)
        for path in self._settings.run_folder(run).iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != MANIFEST:
                path.unlink()

    def _outbox(self, run: str) -> list[Path]:
        return list(self._settings.run_folder(run).glob("outbox/[0-9]*-*"))

    def _site(self, assignment: Assignment, progress: Progress) -> Site:
        run, name = assignment.run, self._settings.name
        known = self._recent.pop(run, None)
        data, memory = self._recent[run] = known or (self._frozen_data(assignment, progress), {})
        for oldest in list(self._recent)[:-RUNS_IN_MEMORY]:
            del self._recent[oldest]
        random = seeded(assignment.seed, name, assignment.step)
        state = State(self._settings.run_folder(run) / "staged", assignment.step, assignment.counted)
        gallery = self._settings.cache / "galleries" / token(name) / f"{token(run)}.html"
        return Site(name, data, Cache(self._settings.cache), random, progress, memory, state, self._pool, gallery)

    def _frozen_data(self, assignment: Assignment, progress: Progress) -> Dataset:
        folder = self._settings.run_folder(assignment.run)
        if not (folder / MANIFEST).exists():
            if assignment.dataset not in self._settings.datasets:
                raise InputError(f'It has no dataset called "{assignment.dataset}". Check spec.dataset.')
            freeze(scan(self._settings.datasets[assignment.dataset], assignment.classes, progress), folder)
        return Dataset(folder)
