"""A worker's loop for one site: pull a task, compute it off the event loop, store the reply, then acknowledge."""

import asyncio
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import structlog

from fedcore.bus.blobs import BlobMissingError, BlobRef
from fedcore.bus.codec import Buffer, Encoded
from fedcore.bus.messages import ENDED, Assignment, Failure, Reply, SiteStatus
from fedcore.bus.site_side import Delivery, SiteSide
from fedcore.bus.streams import ACK_WAIT
from fedcore.core import prometheus
from fedcore.core.aio import alongside, first_of
from fedcore.core.errors import FedcoreError
from fedcore.site.executor import Answer, Executor

HEARTBEAT, NOTICES_EVERY, TIDY_EVERY = 0.5, 0.5, 30.0
CROWD = 50  # sites in one process, beyond which they speak more rarely, or they would do little else
FETCHES = 20  # of a task's data, which a lagging node of a cluster may not have yet
NOTICE_LAG = 4.0  # seconds by which such a node's notices may be behind

log = structlog.get_logger()


class UnwantedError(Exception):
    """Unwinds a computation whose step has closed."""


class ComputeSlot:
    """What the sites of one process share. One computes at a time, so its threads and random seeds are its own."""

    def __init__(self, sites: int = 1) -> None:
        self.slack = max(1, sites / CROWD)  # what the pauses between a site's words are multiplied by
        self.turn = asyncio.Lock()
        self.thread = ThreadPoolExecutor(1)  # always the same one: OpenMP gives each thread a team of its own
        self.buffers: Mapping[str, Buffer] = {}  # the last task's, which the next one often repeats


class Worker:
    def __init__(self, mailbox: SiteSide, host: Executor, bench: ComputeSlot) -> None:
        self._mailbox, self._host, self._bench = mailbox, host, bench
        self._holding: Delivery | None = None
        self._place, self._progress = ("", ""), 0.0  # a run and a step, and how far through it
        self._trouble: str | None = None

    async def serve(self) -> None:
        await self._mailbox.login.claim()
        async with alongside(self._beat(), self._tidy(), self._mailbox.login.keep(self._bench.slack)):
            async for delivery in self._mailbox.deliveries(self._bench.slack):
                if await self._must_wait(delivery.assignment):
                    await self._announce()
                    await delivery.postpone()
                    continue
                assignment, self._holding = delivery.assignment, delivery
                self._place, self._progress = (assignment.run, assignment.step), 0
                with structlog.contextvars.bound_contextvars(
                    site=self._mailbox.site, run=assignment.run, step=assignment.step
                ):
                    await self._announce()
                    if not await first_of(
                        self._answer(assignment), self._until_closed(assignment), self._keep(delivery)
                    ):
                        log.info("dropped a task whose step has closed")
                self._holding = None
                await delivery.finish()
                await self._announce()

    async def _must_wait(self, assignment: Assignment) -> bool:
        """For the site's owner, or for a node of the broker that does not have the proposal yet."""
        admission, run, self._trouble = self._host.admission, assignment.run, None
        try:
            if assignment.is_proposed and not admission.proposal(run):
                if (proposal := await self._mailbox.proposal(run)) is None:
                    return not await self._is_closed(assignment)
                admission.receive(proposal)
            return admission.holds(run)
        except (OSError, FedcoreError) as error:
            log.error("cannot tell whether a run is approved, and so holds it", run=run, reason=str(error))
            self._trouble = "It cannot read or write its record of approvals. Its own log says why."
            return True

    async def _beat(self) -> None:
        while True:
            await self._announce()
            await asyncio.sleep(HEARTBEAT * self._bench.slack)

    async def _keep(self, delivery: Delivery) -> None:
        while True:
            await asyncio.sleep(min(HEARTBEAT * self._bench.slack, ACK_WAIT / 3))
            await delivery.keep()

    async def _announce(self) -> None:
        run, step = self._place
        site, datasets, is_busy = self._mailbox.site, self._host.datasets, self._holding is not None
        doing = {"is_busy": is_busy, "run": run, "step": step, "progress": self._progress, "trouble": self._trouble}
        status = SiteStatus(site=site, datasets=datasets, slack=self._bench.slack, holding=self._held(), **doing)
        await self._mailbox.announce(status)

    def _held(self) -> list[str]:
        try:
            return self._host.admission.held()
        except (OSError, FedcoreError):  # the next task logs why
            return []

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_EVERY)
            for run in self._held():
                if (await self._mailbox.notice(run)).closed_through == ENDED:
                    self._host.admission.forget(run)
            for run in self._host.untidy_runs():
                if (await self._mailbox.notice(run)).closed_through == ENDED:
                    await asyncio.get_running_loop().run_in_executor(self._bench.thread, self._host.tidy, run)

    async def _until_closed(self, assignment: Assignment) -> None:
        while True:
            await asyncio.sleep(NOTICES_EVERY * self._bench.slack)
            if await self._is_closed(assignment):
                return

    async def _is_closed(self, assignment: Assignment) -> bool:
        return (await self._mailbox.notice(assignment.run)).closes(assignment)

    async def _answer(self, assignment: Assignment) -> bool:
        """False if the reply is no longer wanted."""
        outcome: BlobRef | Failure
        setbacks = None
        if self._host.is_past(assignment) and not await self._is_closed(assignment):
            await asyncio.sleep(NOTICE_LAG)  # in which a notice that closes it ends this
            log.warning("repeats a step, as the hub has gone back in time")
        async with self._bench.turn:
            if await self._is_closed(assignment):
                return False
            began = time.monotonic()
            try:
                self._host.gate.check_envelope(assignment)
                with self._host.attempt(assignment):
                    reply, setbacks = await self._compute(assignment, await self._fetch(assignment))
                if await self._is_closed(assignment):
                    return False
                outcome = await self._mailbox.uploads(assignment.run).put(assignment.step, reply)
            except BlobMissingError:
                return False
            except Exception as error:
                log.error("the task failed", reason=str(error), exc_info=not isinstance(error, FedcoreError))
                outcome = self._host.gate.failure(assignment, error)
        stored = Reply(outcome=outcome, answers=assignment.digest, setbacks=setbacks)
        is_first = await self._mailbox.reply(assignment, stored)
        event = "replied" if is_first else "the step already has this site's reply, and the first one stands"
        log.info(event, task=assignment.task, seconds=round(seconds := time.monotonic() - began, 3))
        prometheus.TASK_SECONDS.labels("failed" if isinstance(outcome, Failure) else "done").observe(seconds)
        self._progress = 1
        return True

    async def _fetch(self, assignment: Assignment) -> Encoded:
        broadcast = self._mailbox.broadcast(assignment.run)
        for _ in range(FETCHES - 1):
            try:
                return await broadcast.get(assignment.parameters, self._bench.buffers)
            except BlobMissingError:
                await asyncio.sleep(0.1)
        return await broadcast.get(assignment.parameters, self._bench.buffers)

    async def _compute(self, assignment: Assignment, parameters: Encoded) -> Answer:
        unwanted = threading.Event()

        def progress(done: int, total: int) -> None:
            if unwanted.is_set():
                raise UnwantedError
            self._progress = min(done / total, 0.999)

        self._bench.buffers = parameters.buffers
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._bench.thread, self._host.answer, assignment, parameters, progress)
        finally:
            unwanted.set()
