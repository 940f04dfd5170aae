"""The runs' requests and statuses. Requesting a failed run again resumes it where it stopped."""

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
    def __init__(self, js: JetStream) -> None:
        self._js = js

    async def ask(self, request: Request, after: Requested | None) -> Requested | None:
        """Replaces the request of that name if it is still `after`. Returns the stored one, which may be another's."""
        sequence = await self._js.put(subjects.request(request.name), pack(request), after.sequence if after else 0)
        return Requested(sequence, request) if sequence else await self.request(request.name)

    async def request(self, name: str) -> Requested | None:
        stored = await self._js.last(subjects.REQUESTS, subjects.request(name))
        return Requested(stored.sequence, unpack(Request, stored.content)) if stored else None

    async def requests(self, after: int = 0) -> AsyncIterator[Requested]:
        """Yields each name's latest request, oldest first."""
        async for stored in self._js.each(subjects.REQUESTS, subjects.EVERY_REQUEST, after):
            try:
                yield Requested(stored.sequence, unpack(Request, stored.content))
            except MalformedError as error:
                log.error("cannot read a request", subject=stored.subject, reason=str(error))

    async def status(self, run: str) -> Reported:
        stored = await self._js.last(subjects.STATUSES, subjects.run_status(run))
        return Reported(stored.sequence, unpack(RunStatus, stored.content)) if stored else Reported(0, RunStatus())

    async def report(self, run: str, status: RunStatus, after: int) -> int | None:
        """Writes a status by compare-and-set. Returns its sequence, or None if the stored one is not `after`."""
        return await self._js.put(subjects.run_status(run), pack(status), after)

    async def forget(self, requested: Requested) -> None:
        await self._js.purge(subjects.REQUESTS, subjects.request(requested.request.name), requested.sequence)
        await self._js.purge(subjects.STATUSES, subjects.run_status(requested.request.id))

    async def store_trouble(self) -> str | None:
        """Returns a message if the store is full. No status can be stored then, so only a test write can show it."""
        try:
            await self._js.with_retry_forever(False).put(subjects.PROBE, bytes(subjects.PROBE_SIZE))
        except StoreFullError as error:
            return str(error)
        return None
