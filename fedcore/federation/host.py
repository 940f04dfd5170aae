"""Runs tasks for one site, and keeps what the site must not lose: each run's frozen files, and its latest reply."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import structlog

from fedcore.bus.codec import Encoded, decode, encode
from fedcore.bus.mailbox import own_version
from fedcore.bus.messages import Assignment
from fedcore.bus.subjects import token
from fedcore.data.dataset import MANIFEST, Dataset, freeze
from fedcore.data.manifest import Manifest, Progress
from fedcore.data.scanning import scan
from fedcore.errors import FedcoreError, InputError
from fedcore.federation.admission import Admission
from fedcore.federation.board import Board
from fedcore.federation.cache import Cache
from fedcore.federation.gate import Gate
from fedcore.federation.outbox import Outbox
from fedcore.federation.policy import Policy, RefusalError
from fedcore.federation.site import Introduction, Pool, PoolPrecision, Site, seeded
from fedcore.federation.state import State
from fedcore.federation.tasks import task_named
from fedcore.federation.undertaking import experiment_in
from fedcore.files import write_whole
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.experiment import Spec
from fedcore.spec.sections import Section
from fedcore.values import Value

MOST_CRASHES = 3
RUNS_IN_MEMORY = 4
MOST_ITEMS = 2**20  # in a task's lists and maps

log = structlog.get_logger()


class PoolSettings(Section):
    precision: PoolPrecision = "bfloat16"


class SiteSettings(Value):
    name: str
    datasets: dict[str, DatasetSpec]
    state: Path
    cache: Path
    records: Path | None = None  # for the audit log, and all else that outlasts runs. By default, `state`.
    policy: Policy = Policy()
    pool: PoolSettings | None = None
    keeps_results: bool = False  # of each run: its model, and the site's own pictures

    @property
    def records_folder(self) -> Path:
        return self.records or self.state

    def run_folder(self, run: str) -> Path:
        return self.state / token(run)


Vet = Callable[[SiteSettings, Spec, Manifest], dict[str, str]]  # gives the kinds of work that the site declines


class Host:
    def __init__(self, settings: SiteSettings, vet: Vet = lambda *_: {}) -> None:
        self.admission, self._vet = Admission(settings.policy, settings.records_folder), vet
        self.gate = Gate(settings.policy, settings.records_folder)
        self.datasets = sorted(filter(settings.policy.allows_dataset, settings.datasets))
        self._settings = settings
        self._pool = Pool(Board(settings.cache), settings.pool.precision) if settings.pool else None
        self._recent: dict[str, tuple[Dataset, dict[str, Any]]] = {}  # by run, the latest last

    def is_past(self, assignment: Assignment) -> bool:
        """Has this site already answered a later task of the run?"""
        return Outbox(self._settings.run_folder(assignment.run)).has_one_after(assignment.order)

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
        task, masking = decode(task_named(assignment.task), parameters, MOST_ITEMS), assignment.masking
        self._settings.policy.check(task, is_masked=masking is not None)
        self.admission.check(assignment, task)
        site = self._site(assignment, progress)
        asked = encode([assignment.step, assignment.task, parameters.digest, *([masking] if masking else [])]).digest
        outbox = Outbox(self._settings.run_folder(assignment.run))
        if (reply := outbox.find(assignment.order, asked)) is None:
            outbox.replace(assignment.order, asked, reply := encode(self.gate.answer(assignment, task, site)))
            log.info("computed", site=self._settings.name, run=assignment.run, step=assignment.step)
        return self.gate.release(assignment, task, site, reply)

    def untidy_runs(self) -> list[str]:
        runs = (path.parent for path in self._settings.state.glob("*/*") if path.name != MANIFEST)
        return sorted({run.name for run in runs if "." not in run.name})  # a folder with a dot is no run's

    def tidy(self, run: str) -> None:
        """After a run's end, only its list of files is worth keeping."""
        self._recent.pop(run, None)
        for path in self._settings.run_folder(run).iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != MANIFEST:
                path.unlink()

    def _site(self, assignment: Assignment, progress: Progress) -> Site:
        run, name = assignment.run, self._settings.name
        known = self._recent.pop(run, None)
        data, memory = self._recent[run] = known or (self._frozen_data(assignment, progress), {})
        self._check_dataset(assignment.dataset, data.manifest.dataset)
        for oldest in list(self._recent)[:-RUNS_IN_MEMORY]:
            del self._recent[oldest]
        random = seeded(assignment.seed, name, assignment.step)
        settings, folder = self._settings, self._settings.run_folder(run)
        return Site(
            name,
            data,
            Cache(settings.cache),
            random,
            progress,
            memory,
            State(folder / "staged", assignment.step, assignment.counted),
            self._pool,
            gallery=settings.cache / "galleries" / token(name) / f"{token(run)}.html",
            least_group=settings.policy.least_group,
            run=run,
            secrets=folder / "secrets",
            records=settings.records_folder,
            introduce=lambda: self._introduction(run, data.manifest),
        )

    def _introduction(self, run: str, manifest: Manifest) -> Introduction | None:
        if (proposal := self.admission.proposal(run)) is None:
            return None
        settings, spec = self._settings, experiment_in(proposal).spec
        is_discreet = settings.policy.epsilon or spec.privacy.secure_aggregation  # a digest can confirm a guess
        return Introduction(
            version=own_version(),
            fingerprint=None if is_discreet else manifest.fingerprint(),
            declines=self._vet(settings, spec, manifest),
            keeps_results=settings.keeps_results,
        )

    def _check_dataset(self, asked: str, frozen: str | None) -> None:
        """A run keeps its list of files, so naming an old run must not open a dataset, or spend another's budget."""
        policy = self._settings.policy
        is_free = policy.datasets is None and policy.epsilon is None
        if not (is_free if frozen is None else frozen == asked and asked in self._settings.datasets):
            raise RefusalError(f'It does not offer the files that this run began with as "{asked}". Start a new run.')

    def _frozen_data(self, assignment: Assignment, progress: Progress) -> Dataset:
        folder, least = self._settings.run_folder(assignment.run), self._settings.policy.least_group
        if not (folder / MANIFEST).exists():
            if assignment.dataset not in self._settings.datasets:
                raise InputError(f'It has no dataset called "{assignment.dataset}". Check spec.dataset.')
            found = scan(self._settings.datasets[assignment.dataset], assignment.classes, progress)
            for warning in found.warnings:
                log.warning("data", site=self._settings.name, dataset=assignment.dataset, warning=warning)
            for file, reason in found.skipped:
                log.warning("skipped", site=self._settings.name, dataset=assignment.dataset, file=file, reason=reason)
            if not (manifest := found.without_groups_below(least)).examples:
                raise RefusalError(
                    f"Its policy allows no figure on fewer than {least} examples, and no class has them."
                )
            freeze(manifest.model_copy(update={"dataset": assignment.dataset}), folder)
        return Dataset(folder)
