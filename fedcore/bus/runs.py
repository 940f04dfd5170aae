"""How a run is asked for, and how it reports back. Asking again for a run that failed takes it up where it stopped."""

from collections.abc import AsyncIterator
from typing import NamedTuple

import structlog

from fedcore.bus import subjects
from fedcore.bus.codec import MalformedError, pack, unpack
from fedcore.bus.jetstream import JetStream, StoreFullError
from fedcore.bus.messages import Request, RunStatus

log = structlog.get_logger()


class Requested(NamedTuple):
    sequence: int
    request: Request


class Reported(NamedTuple):
    sequence: int  # 0 before the first report
    status: RunStatus


class Runs:
    def __init__(self, link: JetStream) -> None:
        self._link = link

    async def ask(self, request: Request, after: Requested | None) -> Requested | None:
        """Replaces the request of that name if it is still `after`. Returns what stands, which may be a rival's."""
        sequence = await self._link.put(subjects.request(request.name), pack(request), after.sequence if after else 0)
        return Requested(sequence, request) if sequence else await self.request(request.name)

    async def request(self, name: str) -> Requested | None:
        stored = await self._link.last(subjects.REQUESTS, subjects.request(name))
        return Requested(stored.sequence, unpack(Request, stored.content)) if stored else None

    async def requests(self, after: int = 0) -> AsyncIterator[Requested]:
        """Each name's latest, oldest first."""
        while stored := await self._link.first(subjects.REQUESTS, subjects.EVERY_REQUEST, after):
            after = stored.sequence
            try:
                yield Requested(stored.sequence, unpack(Request, stored.content))
            except MalformedError as error:
                log.error("cannot read a request", subject=stored.subject, reason=str(error))

    async def status(self, run: str) -> Reported:
        stored = await self._link.last(subjects.STATUSES, subjects.run_status(run))
        return Reported(stored.sequence, unpack(RunStatus, stored.content)) if stored else Reported(0, RunStatus())

    async def report(self, run: str, status: RunStatus, after: int) -> int | None:
        return await self._link.put(subjects.run_status(run), pack(status), after)

    async def forget(self, requested: Requested) -> None:
        await self._link.purge(subjects.REQUESTS, subjects.request(requested.request.name), requested.sequence)
        await self._link.purge(subjects.STATUSES, subjects.run_status(requested.request.id))

    async def store_trouble(self) -> str | None:
        """A store that is full takes no status either, so only a write of one's own can show it."""
        try:
            await self._link.with_patience(False).put(subjects.PROBE, bytes(subjects.PROBE_SIZE))
        except StoreFullError as error:
            return str(error)
        return None
