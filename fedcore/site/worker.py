"""A worker's loop for one site: pull a task, compute it off the event loop, upload the reply, then acknowledge."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial

import structlog

from fedcore.bus.blobs import BlobMissingError, BlobRef
from fedcore.bus.codec import Buffer, Encoded
from fedcore.bus.messages import ENDED, Assignment, Failure, Proposal, Reply, SiteStatus
from fedcore.bus.site_side import Delivery, SiteSide
from fedcore.bus.streams import ACK_WAIT
from fedcore.core import prometheus
from fedcore.core.aio import alongside, first_of
from fedcore.core.errors import FedcoreError, OwnCodeError
from fedcore.core.webhook import Notification, notify
from fedcore.site.executor import Executor
from fedcore.site.outbox import Answer
from fedcore.site.turns import Turns

HEARTBEAT, NOTICES_EVERY, TIDY_EVERY = 0.5, 0.5, 30.0  # seconds
CROWD = 50  # sites in one process, beyond which heartbeats and polls slow down, or they would take all its time
FETCHES = 20  # tries at a task's parameters, which a lagging node of the broker may not have yet
NOTICE_LAG = 4.0  # seconds by which such a node's notices may be behind

log = structlog.get_logger()


class StepClosedError(Exception):
    """Unwinds a computation whose step has closed."""


class ComputeSlot:
    """The one compute thread that a process's sites share. They take turns, so none disturbs another's random state."""

    def __init__(self, sites: int = 1, turns: Turns | None = None) -> None:
        self.slack = max(1, sites / CROWD)  # multiplies the intervals of heartbeats and polls
        self.lock = asyncio.Lock()
        self.thread = ThreadPoolExecutor(1)  # always the same one: OpenMP gives each thread a team of its own
        self.turns = turns
        # The large arrays of the last task that had any. A later task often repeats them, and need not fetch them.
        self.buffers: Mapping[str, Buffer] = {}


class Worker:
    def __init__(self, bus: SiteSide, executor: Executor, slot: ComputeSlot, webhook: str | None = None) -> None:
        self._webhook = webhook
        self._bus, self._executor, self._slot = bus, executor, slot
        self._delivery: Delivery | None = None
        self._position, self._progress = ("", ""), 0.0  # a run and a step, and how far through it
        self._trouble: str | None = None

    async def serve(self) -> None:
        await self._bus.login.claim()
        async with alongside(
            self._heartbeat(), self._tidy(), self._tell_of_approvals(), self._bus.login.keep(self._slot.slack)
        ):
            async for delivery in self._bus.deliveries(self._slot.slack):
                if await self._must_wait(delivery.assignment):
                    await self._announce()
                    await delivery.postpone()
                    continue
                assignment, self._delivery = delivery.assignment, delivery
                self._position, self._progress = (assignment.run, assignment.step), 0
                with structlog.contextvars.bound_contextvars(
                    site=self._bus.site, run=assignment.run, step=assignment.step
                ):
                    await self._announce()
                    if not await first_of(
                        self._answer(assignment), self._until_closed(assignment), self._extend_ack_deadline(delivery)
                    ):
                        log.info("dropped a task whose step has closed")
                self._delivery = None
                await delivery.finish()
                await self._announce()

    async def _must_wait(self, assignment: Assignment) -> bool:
        """Whether to postpone a task, as its run awaits approval or the broker does not have its proposal yet."""
        approval, run, self._trouble = self._executor.approval, assignment.run, None
        try:
            if assignment.is_proposed and not approval.proposal(run):
                if (proposal := await self._bus.proposal(run)) is None:
                    return not await self._is_closed(assignment)
                approval.receive(proposal)
            return approval.holds(run)
        except (OSError, FedcoreError) as error:
            log.error("cannot tell whether a run is approved, and so holds it", run=run, reason=str(error))
            self._trouble = "It cannot read or write its record of approvals. Its own log says why."
            return True

    async def _heartbeat(self) -> None:
        while True:
            await self._announce()
            await asyncio.sleep(HEARTBEAT * self._slot.slack)

    async def _extend_ack_deadline(self, delivery: Delivery) -> None:
        while True:
            await asyncio.sleep(min(HEARTBEAT * self._slot.slack, ACK_WAIT / 3))
            await delivery.keep()

    async def _announce(self) -> None:
        run, step = self._position
        site, datasets, is_busy = self._bus.site, self._executor.datasets, self._delivery is not None
        doing = {"is_busy": is_busy, "run": run, "step": step, "progress": self._progress, "trouble": self._trouble}
        status = SiteStatus(site=site, datasets=datasets, slack=self._slot.slack, holding=self._held(), **doing)
        await self._bus.announce(status)

    def _held(self) -> list[str]:
        try:
            return self._executor.approval.held()
        except (OSError, FedcoreError):  # the next task logs why
            return []

    async def _tell_of_approvals(self) -> None:
        """Calls the webhook for each run that waits for the owner. A restart calls it again."""
        told: set[str] = set()
        while self._webhook:
            for run in sorted(set(self._held()) - told):
                told.add(run)
                name, site = proposal.name if (proposal := self._proposal(run)) else run, self._bus.site
                text = f'The run "{name}" waits for approval at {site}.'
                await notify(self._webhook, Notification(event="approval", name=name, run=run, text=text, sites=[site]))
            await asyncio.sleep(HEARTBEAT)

    def _proposal(self, run: str) -> Proposal | None:
        with suppress(OSError, FedcoreError):
            return self._executor.approval.proposal(run)
        return None

    async def _tidy(self) -> None:
        """Deletes the temporary files and undecided proposals of runs that have ended."""
        while True:
            await asyncio.sleep(TIDY_EVERY)
            for run in self._held():
                if (await self._bus.notice(run)).closed_through == ENDED:
                    self._executor.approval.forget(run)
            for run in self._executor.runs_with_temporary_files():
                if (await self._bus.notice(run)).closed_through == ENDED:
                    await asyncio.get_running_loop().run_in_executor(self._slot.thread, self._executor.tidy, run)

    async def _until_closed(self, assignment: Assignment) -> None:
        while True:
            await asyncio.sleep(NOTICES_EVERY * self._slot.slack)
            if await self._is_closed(assignment):
                return

    async def _is_closed(self, assignment: Assignment) -> bool:
        return (await self._bus.notice(assignment.run)).closes(assignment)

    async def _answer(self, assignment: Assignment) -> bool:
        """Sends the task's reply or failure. Returns False if its step closed first."""
        outcome: BlobRef | Failure
        setbacks = None
        if self._executor.is_past(assignment) and not await self._is_closed(assignment):
            await asyncio.sleep(NOTICE_LAG)  # a notice that closes the step may still arrive and cancel this
            log.warning("repeats a step, as the hub has gone back in time")
        async with self._slot.lock:
            if await self._is_closed(assignment):
                return False
            began = time.monotonic()
            try:
                self._executor.egress.check_envelope(assignment)
                with self._executor.attempt(assignment):
                    reply, setbacks = await self._compute(assignment, await self._fetch(assignment))
                if await self._is_closed(assignment):
                    return False
                outcome = await self._bus.uploads(assignment.run).put(assignment.step, reply)
            except BlobMissingError:
                return False
            except Exception as error:
                is_expected = isinstance(error, FedcoreError) and not isinstance(error, OwnCodeError)
                log.error("the task failed", reason=str(error), exc_info=not is_expected)
                outcome = self._executor.egress.failure(assignment, error)
        stored = Reply(outcome=outcome, answers=assignment.digest, setbacks=setbacks)
        is_first = await self._bus.reply(assignment, stored)
        event = "replied" if is_first else "the step already has this site's reply, and the first one stands"
        log.info(event, task=assignment.task, seconds=round(seconds := time.monotonic() - began, 3))
        prometheus.TASK_SECONDS.labels("failed" if isinstance(outcome, Failure) else "done").observe(seconds)
        self._progress = 1
        return True

    async def _fetch(self, assignment: Assignment) -> Encoded:
        broadcast = self._bus.broadcast(assignment.run)
        for _ in range(FETCHES - 1):
            try:
                return await broadcast.get(assignment.parameters, self._slot.buffers)
            except BlobMissingError:
                await asyncio.sleep(0.1)
        return await broadcast.get(assignment.parameters, self._slot.buffers)

    async def _compute(self, assignment: Assignment, parameters: Encoded) -> Answer:
        unwanted = threading.Event()

        def answer() -> Answer:
            with turns.during_a_task() if (turns := self._slot.turns) else nullcontext(lambda: None) as take_turn:
                return self._executor.answer(assignment, parameters, partial(progress, take_turn))

        def progress(take_turn: Callable[[], None], done: int, total: int) -> None:
            if unwanted.is_set():
                raise StepClosedError
            self._progress = min(done / total, 0.999)
            take_turn()

        self._slot.buffers = parameters.buffers or self._slot.buffers
        try:
            return await asyncio.get_running_loop().run_in_executor(self._slot.thread, answer)
        finally:
            unwanted.set()
