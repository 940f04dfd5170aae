"""Runs one site's tasks: it checks each against the policy and the approval, and computes it through `Egress`.

It keeps on disk what a restart must not lose: each run's frozen list of files, and its latest reply.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import structlog

import fedcore.privacy.secagg.tasks  # noqa: F401  (registers the secure sum's tasks)
from fedcore.bus.codec import Encoded, decode, digest_of, encode
from fedcore.bus.messages import Assignment, Fold, Setbacks, own_version
from fedcore.bus.subjects import token
from fedcore.core.errors import FedcoreError
from fedcore.core.files import make_folder, write_whole
from fedcore.data.cache import Cache
from fedcore.data.dataset import MANIFEST, Dataset
from fedcore.data.folds import in_fold
from fedcore.data.manifest import Manifest, Progress
from fedcore.protocol.disclosures import RefusalError, experiment_in
from fedcore.protocol.gpu_queue import GpuQueue
from fedcore.protocol.site import Introduction, Pool, Site, State, seeded
from fedcore.protocol.tasks import task_named
from fedcore.site.approval import RunApproval
from fedcore.site.config import SiteSettings
from fedcore.site.data_seal import RunData
from fedcore.site.egress import Egress
from fedcore.site.outbox import Answer, Outbox
from fedcore.spec.experiment import Spec

MAX_CRASHES = 3
RUNS_IN_MEMORY = 4
MAX_ITEMS = 2**20  # in a task's lists and maps
HISTORY_BYTES = 2**31  # of staged values that only a hub restored from a backup would ask for
NOISY_STEPS = "noisy-steps"  # a folder with one marker file for each reply that had noise
OUTLAST_A_RUN = (MANIFEST, NOISY_STEPS)
RunCheck = Callable[[SiteSettings, Spec, Manifest], dict[str, str]]  # returns the kinds of work that the site declines

log = structlog.get_logger()


class OpenRun(NamedTuple):
    """What a site keeps in memory between a run's tasks."""

    data: Dataset
    seal: str
    memory: dict[str, Any]


class Executor:
    def __init__(
        self,
        settings: SiteSettings,
        check_run: RunCheck = lambda *_: {},
        password: str = "",
        history_bytes: int = HISTORY_BYTES,
    ) -> None:
        secret = password if settings.seal_secret is None else settings.seal_secret
        self._data = RunData(settings, secret)
        self.approval, self._check_run = RunApproval(settings.policy, settings.records_folder), check_run
        self.egress = Egress(settings.policy, settings.records_folder)
        self.datasets = sorted(filter(settings.policy.allows_dataset, settings.datasets))
        self._settings, self._history_bytes = settings, history_bytes
        self._pool = Pool(GpuQueue(settings.cache), settings.pool.precision) if settings.pool else None
        self._recent: dict[str, OpenRun] = {}  # by run, the latest last

    def is_past(self, assignment: Assignment) -> bool:
        """Has this site already answered a later task of the run?"""
        return Outbox(self._settings.run_folder(assignment.run)).has_one_after(assignment.order)

    @contextmanager
    def attempt(self, assignment: Assignment) -> Iterator[None]:
        """Counts crashes by a marker file that only a crash leaves behind, and gives a task up after too many."""
        marks = self._settings.run_folder(assignment.run) / "attempts"
        try:
            crashes = len(list(marks.glob(f"{assignment.order}-*")))
            if crashes >= MAX_CRASHES:
                raise FedcoreError(
                    f"This task crashed its worker {crashes} times, and was given up. "
                    "That often means too little memory: lower train.batchSize or model.imageSize."
                )
            for private in (self._settings.state, self._settings.records_folder, marks.parent):
                make_folder(private, 0o700)
            write_whole(marks / f"{assignment.order}-{crashes}", b"", durable=False)
            yield
        finally:
            shutil.rmtree(marks, ignore_errors=True)

    def answer(self, assignment: Assignment, parameters: Encoded, progress: Progress) -> Answer:
        """Checks and computes a task, blocking meanwhile. A redelivered task is answered from the outbox."""
        task = decode(task_named(assignment.task), parameters, MAX_ITEMS)
        self._settings.policy.check(task, is_masked=assignment.masking is not None)
        self.approval.check(assignment, task)
        if bool(assignment.check) != (task.work == "drift"):  # or a task could reach what the policy withholds
            raise RefusalError("It reads its data without labels for a check for drift, and for nothing else.")
        if assignment.fold and self._settings.policy.epsilon:
            raise RefusalError("Its policy has a privacy budget, and a fold would test on what the budget protects.")
        site, outbox = self._site(assignment, progress), Outbox(self._settings.run_folder(assignment.run))
        if (answer := outbox.find(assignment.order, assignment.digest)) is None:
            reply, has_noise = encode(self.egress.answer(assignment, task, site)), task.noise_asked() is not None
            repeats = self._count_repeat(assignment) if has_noise else 0
            setbacks = Setbacks(lost=sorted(site.state.lost), repeats=repeats)
            answer = Answer(reply, None if setbacks == Setbacks() else setbacks)
            outbox.replace(assignment.order, assignment.digest, answer, durable=has_noise)
            log.info("computed", site=self._settings.name, run=assignment.run, step=assignment.step)
        return answer._replace(reply=self.egress.release(assignment, task, site, answer.reply))

    def runs_with_temporary_files(self) -> list[str]:
        runs = (path.parent for path in self._settings.state.glob("*/*") if path.name not in OUTLAST_A_RUN)
        return sorted({run.name for run in runs if "." not in run.name})  # a run's folder has no dot in its name

    def tidy(self, run: str) -> None:
        """Deletes the temporary files of a run that has ended."""
        self._recent.pop(run, None)
        for path in self._settings.run_folder(run).iterdir():
            if path.name in OUTLAST_A_RUN:
                continue
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()

    def _count_repeat(self, assignment: Assignment) -> int:
        """How many noisy replies to this step came before this one. The run's ε must count them all."""
        marks, step = self._settings.run_folder(assignment.run) / NOISY_STEPS, digest_of(assignment.first_try.encode())
        earlier = len(list(marks.glob(f"{step}-*")))
        write_whole(marks / f"{step}-{earlier}", b"")
        return earlier

    def _site(self, assignment: Assignment, progress: Progress) -> Site:
        """Opens the run's data, and builds the `Site` on which a task runs."""
        settings, run = self._settings, assignment.run
        name, folder, known = settings.name, settings.run_folder(run), self._recent.pop(run, None)
        if assignment.check:
            known = OpenRun(self._data.for_check(assignment, folder, progress), seal="", memory={})
        elif not (known and assignment.data_seal in (None, known.seal) and (folder / MANIFEST).exists()):
            known = OpenRun(*self._data.open(assignment, folder, progress), memory={})
        if not assignment.check:
            self._recent[run] = known
        self._check_dataset(assignment.dataset, known.data.manifest.dataset)
        for oldest in list(self._recent)[:-RUNS_IN_MEMORY]:
            del self._recent[oldest]
        known = self._in_fold(known, assignment.fold) if assignment.fold else known
        return Site(
            name,
            known.data,
            Cache(settings.cache),
            seeded(assignment.seed, name, assignment.first_try),
            progress,
            known.memory,
            State(folder / "staged", assignment.step, assignment.counted, self._history_bytes),
            self._pool,
            gallery=settings.cache / "galleries" / token(name) / f"{token(run)}.html",
            least_patients=settings.policy.least_group,
            run=run,
            data_seal=known.seal,
            consents=self.approval.consents(run),
            secrets=folder / "secrets",
            records=settings.records_folder,
            introduce=lambda: self._introduction(run, known.data.manifest),
        )

    def _in_fold(self, whole: OpenRun, fold: Fold) -> OpenRun:
        """The run's data as the fold splits it, with a memory of its own. Only the latest fold's is kept."""
        if whole.memory.get("fold", [None])[0] != fold:
            manifest = in_fold(whole.data.manifest, fold, self._settings.policy.least_group)
            whole.memory["fold"] = (
                fold,
                OpenRun(whole.data.split_as(manifest, f"{fold.number}-of-{fold.of}"), whole.seal, {}),
            )
        return whole.memory["fold"][1]

    def _introduction(self, run: str, manifest: Manifest) -> Introduction | None:
        if (proposal := self.approval.proposal(run)) is None:
            return None
        settings, spec = self._settings, experiment_in(proposal).spec
        is_private = settings.policy.epsilon or spec.privacy.secure_aggregation
        return Introduction(
            version=own_version(),
            fingerprint=None if is_private else manifest.fingerprint(),  # a digest can confirm a guess at the data
            declines=self._check_run(settings, spec, manifest),
            keeps_results=settings.keeps_results,
        )

    def _check_dataset(self, asked: str, frozen: str | None) -> None:
        """Refuses a task that names an old run to reach another dataset's files, or to spend another's budget."""
        policy = self._settings.policy
        is_free = policy.datasets is None and policy.epsilon is None
        if not (is_free if frozen is None else frozen == asked and asked in self._settings.datasets):
            raise RefusalError(f'It does not offer the files that this run began with as "{asked}". Start a new run.')
