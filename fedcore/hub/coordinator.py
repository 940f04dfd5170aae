"""One coordinator: it claims the runs that want conducting and that no other replica holds."""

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
GIVE_WAY = 0.3  # seconds for each run already held, so that the least busy replica claims first

log = structlog.get_logger()


@dataclass
class Candidate:
    requested: Requested
    lease: Lease
    work: asyncio.Task[bool] | None = None


class Coordinator:
    def __init__(self, link: JetStream, name: str, storage: Storage) -> None:
        self._hub, self._runs, self._streams = HubSide(link), Runs(link), Streams(link, storage)
        self._presence = Presence(self._hub, self._streams)
        self._holder = Holder(name=name, token=uuid.uuid4().hex)
        self._candidates: dict[str, Candidate] = {}  # by run
        self._read_through = 0
        self.has_streams = False

    async def serve(self) -> None:
        """The broker may come back with an older store, so after each new connection everything is read again."""
        connection = self._hub.link.connection
        while True:
            await connection.until_up()
            await first_of(self._serve_connection(), connection.until_lost())

    async def _serve_connection(self) -> None:
        self._candidates, self._read_through = {}, 0
        await self._streams.prepare()
        await self._hub.greet()
        self.has_streams = True
        async with alongside(
            self._presence.serve(), keep_sweeping(self._hub), keep_reservations(self._hub, self._streams)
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
                    prometheus.SITES_PRESENT.set(
                        sum(not self._presence.is_away(site) for site in self._presence.sites())
                    )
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
        candidate = self._candidates[run]
        if candidate.work and not candidate.work.done():
            return
        has_answered = candidate.work is not None and candidate.work.result()
        candidate.work = None
        if has_answered or _is_answered(await candidate.lease.look(), candidate.requested):
            del self._candidates[run]
        elif candidate.lease.is_free(GIVE_WAY * self._runs_held()):
            standing = await self._runs.request(candidate.requested.request.name)
            if standing == candidate.requested:
                conductor = RunController(self._hub, self._presence, candidate.lease, candidate.requested)
                candidate.work = asyncio.create_task(conductor.answer())
            elif standing is None or standing.sequence > candidate.requested.sequence:  # deleted, or replaced
                del self._candidates[run]


def _is_answered(status: RunStatus, requested: Requested) -> bool:
    """A run that another coordinator's code did not fit is not: this one may be the version that it needs."""
    if status.request != requested.sequence:  # even a later request's: the store may have lost that one
        return False
    return status.state not in ("Pending", "Running") and not (status.state == "Suspended" and status.failure)
