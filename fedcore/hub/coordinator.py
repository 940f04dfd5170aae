"""One coordinator replica. It claims the runs that have work to do and that no other replica holds."""

import asyncio
import uuid
from dataclasses import dataclass

import structlog

from fedcore.bus.codec import MalformedError
from fedcore.bus.hub_side import HubSide
from fedcore.bus.jetstream import JetStream
from fedcore.bus.lease import Lease
from fedcore.bus.messages import Holder, RunStatus
from fedcore.bus.runs import Requested, Runs
from fedcore.bus.streams import Storage, Streams
from fedcore.core import prometheus
from fedcore.core.aio import alongside, first_of, stop
from fedcore.federation.presence import Presence
from fedcore.hub.cleanup import keep_reservations, keep_sweeping
from fedcore.hub.run_controller import RunController

TICK = 0.2
CLAIM_DELAY = 0.3  # seconds for each run already held, so that the least busy replica claims first

log = structlog.get_logger()


@dataclass
class Candidate:
    """A request that this replica is carrying out, or may yet have to."""

    requested: Requested
    lease: Lease
    work: asyncio.Task[bool] | None = None


class Coordinator:
    def __init__(self, js: JetStream, name: str, storage: Storage, webhook: str | None = None) -> None:
        self._webhook = webhook
        self._bus, self._runs, self._streams = HubSide(js), Runs(js), Streams(js, storage)
        self._presence = Presence(self._bus, self._streams)
        self._holder = Holder(name=name, token=uuid.uuid4().hex)
        self._candidates: dict[str, Candidate] = {}  # by run
        self._read_through = 0
        self.has_streams = False

    async def serve(self) -> None:
        """Serves runs, and reads everything again after each reconnection, as the broker may have an older store."""
        connection = self._bus.js.connection
        while True:
            await connection.until_up()
            await first_of(self._serve_connection(), connection.until_lost())

    async def _serve_connection(self) -> None:
        self._candidates, self._read_through = {}, 0
        await self._streams.prepare()
        await self._bus.greet()
        self.has_streams = True
        async with alongside(
            self._presence.serve(), keep_sweeping(self._bus), keep_reservations(self._bus, self._streams)
        ):
            try:
                while True:
                    await self._read_requests()
                    for run in list(self._candidates):
                        try:
                            await self._consider(run)
                        except MalformedError as error:
                            log.error("left a run to the version that can read it", run=run, reason=str(error))
                            del self._candidates[run]
                    prometheus.RUNS_HELD.set(self._runs_held())
                    present = sum(not self._presence.is_away(site) for site in self._presence.sites())
                    prometheus.SITES_PRESENT.set(present)
                    await asyncio.sleep(TICK)
            finally:
                await stop(*(candidate.work for candidate in self._candidates.values() if candidate.work))

    def _runs_held(self) -> int:
        return sum(candidate.work is not None for candidate in self._candidates.values())

    async def _read_requests(self) -> None:
        async for requested in self._runs.requests(self._read_through):
            self._read_through, run = requested.sequence, requested.request.id
            if (earlier := self._candidates.get(run)) and earlier.work:
                await stop(earlier.work)
            self._candidates[run] = Candidate(requested, Lease(self._runs, run, self._holder))

    async def _consider(self, run: str) -> None:
        """Starts work on a run whose lease is free, and forgets a run whose request has been answered."""
        candidate = self._candidates[run]
        if candidate.work and not candidate.work.done():
            return
        has_answered = candidate.work is not None and candidate.work.result()
        candidate.work = None
        if has_answered or _is_answered(await candidate.lease.look(), candidate.requested):
            del self._candidates[run]
        elif candidate.lease.is_free(CLAIM_DELAY * self._runs_held()):
            current = await self._runs.request(candidate.requested.request.name)
            if current == candidate.requested:
                controller = RunController(
                    self._bus, self._presence, candidate.lease, candidate.requested, self._webhook
                )
                candidate.work = asyncio.create_task(controller.answer())
            elif current is None or current.sequence > candidate.requested.sequence:  # deleted, or replaced
                del self._candidates[run]


def _is_answered(status: RunStatus, requested: Requested) -> bool:
    """Whether the request needs no more work.

    A run that was suspended for want of another version still needs work, as this replica may have that version.
    """
    if status.request != requested.sequence:  # even if it answers a later request: the store may have lost that one
        return False
    return status.state not in ("Pending", "Running") and not (status.state == "Suspended" and status.failure)
