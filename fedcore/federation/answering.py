"""A worker's loop for one site: pull a task, compute it off the event loop, store the reply, then acknowledge."""

import asyncio
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import structlog

from fedcore.bus.blobs import BlobMissingError, Parcel
from fedcore.bus.codec import Buffer
from fedcore.bus.mailbox import Delivery, Mailbox
from fedcore.bus.messages import Assignment, Failure, Reply, SiteStatus
from fedcore.errors import FedcoreError
from fedcore.federation.host import Host

HEARTBEAT = 0.5


class Workbench:
    """What the sites of one process share. One computes at a time, so its threads and random seeds are its own."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.thread = ThreadPoolExecutor(1)  # always the same one: OpenMP gives each thread a team of its own
        self.buffers: Mapping[str, Buffer] = {}  # the last task's, which the next one often repeats


class Answerer:
    def __init__(self, mailbox: Mailbox, host: Host, bench: Workbench) -> None:
        self._mailbox, self._host, self._bench = mailbox, host, bench
        self._status = SiteStatus(site=mailbox.site)
        self._holding: Delivery | None = None

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._beat())
            async for delivery in self._mailbox.deliveries():
                self._holding = delivery
                await self._answer(delivery.assignment)
                self._holding = None
                await delivery.finish()

    async def _beat(self) -> None:
        while True:
            await self._mailbox.announce(self._status)
            if self._holding:
                await self._holding.keep()
            await asyncio.sleep(HEARTBEAT)

    async def _answer(self, assignment: Assignment) -> None:
        log = structlog.get_logger().bind(site=self._mailbox.site, run=assignment.run, step=assignment.step)
        self._note(assignment, 0)
        outcome: Parcel | Failure
        async with self._bench.turn:
            began = time.monotonic()
            try:
                outcome = await self._compute(assignment)
            except BlobMissingError:
                log.info("skipped a task whose step has closed")
                return
            except Exception as error:
                log.error("the task failed", reason=str(error), exc_info=not isinstance(error, FedcoreError))
                outcome = self._host.gate.failure(error)
        await self._mailbox.reply(assignment, Reply(outcome=outcome))
        log.info("replied", task=assignment.task, seconds=round(time.monotonic() - began, 3))
        self._note(assignment, 1)
        await self._mailbox.announce(self._status)

    async def _compute(self, assignment: Assignment) -> Parcel:
        def progress(done: int, total: int) -> None:
            self._note(assignment, min(done / total, 0.999))

        parameters = await self._mailbox.broadcast(assignment.run).get(assignment.parameters, self._bench.buffers)
        self._bench.buffers = parameters.buffers
        loop = asyncio.get_running_loop()
        reply = await loop.run_in_executor(self._bench.thread, self._host.answer, assignment, parameters, progress)
        return await self._mailbox.uploads(assignment.run).put(assignment.step, reply)

    def _note(self, assignment: Assignment, progress: float) -> None:
        self._status = SiteStatus(site=self._mailbox.site, run=assignment.run, step=assignment.step, progress=progress)
