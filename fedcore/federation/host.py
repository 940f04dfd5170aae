"""Runs tasks for one site, and keeps what the site must not lose: each run's frozen files, and its latest reply."""

from pathlib import Path
from typing import Any

from fedcore.bus.codec import Encoded, decode, encode, pack, unpack
from fedcore.bus.messages import Assignment
from fedcore.bus.subjects import token
from fedcore.bus.values import Value
from fedcore.data.dataset import MANIFEST, Dataset, freeze, scan
from fedcore.data.manifest import Progress
from fedcore.errors import InputError
from fedcore.federation.cache import Cache
from fedcore.federation.gate import Gate, Policy
from fedcore.federation.site import Site, seeded
from fedcore.federation.tasks import task_named
from fedcore.files import write_whole


class SiteSettings(Value):
    name: str
    datasets: dict[str, Path]
    state: Path
    cache: Path
    policy: Policy = Policy()

    def run_folder(self, run: str) -> Path:
        return self.state / token(run)


class Host:
    def __init__(self, settings: SiteSettings) -> None:
        self.gate = Gate(settings.policy)
        self._settings = settings
        self._latest: tuple[str, Dataset, dict[str, Any]] | None = None

    def answer(self, assignment: Assignment, parameters: Encoded, progress: Progress) -> Encoded:
        """Blocks while it computes. A task that comes again is answered from the outbox, not computed twice."""
        kind = task_named(assignment.task)
        outbox = self._settings.run_folder(assignment.run) / "outbox"
        kept = outbox / encode([assignment.step, assignment.task, parameters.digest]).digest
        if kept.exists():
            return encode(unpack(kind.reply_type(), kept.read_bytes()))
        reply = self.gate.answer(decode(kind, parameters), self._site(assignment, progress))
        for closed in outbox.glob("*"):  # a run's next task shows that its earlier steps have closed
            closed.unlink()
        write_whole(kept, pack(reply))
        return encode(reply)

    def _site(self, assignment: Assignment, progress: Progress) -> Site:
        if self._latest is None or self._latest[0] != assignment.run:
            self._latest = assignment.run, self._frozen_data(assignment, progress), {}
        _, data, memory = self._latest
        name = self._settings.name
        return Site(
            name, data, Cache(self._settings.cache), seeded(assignment.seed, name, assignment.step), progress, memory
        )

    def _frozen_data(self, assignment: Assignment, progress: Progress) -> Dataset:
        folder = self._settings.run_folder(assignment.run)
        if not (folder / MANIFEST).exists():
            if assignment.dataset not in self._settings.datasets:
                raise InputError(f'It has no dataset called "{assignment.dataset}". Check spec.dataset.')
            freeze(scan(self._settings.datasets[assignment.dataset], assignment.classes, progress), folder)
        return Dataset(folder)
