"""A run's write-once log of decisions. The first writer of a step wins, and every later writer adopts its entry."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Literal, NamedTuple

import structlog
from pydantic import Field

from fedcore.bus import subjects
from fedcore.bus.blobs import BlobRef
from fedcore.bus.codec import digest_of, pack, unpack
from fedcore.bus.jetstream import JetStream
from fedcore.bus.messages import Setbacks
from fedcore.core import prometheus
from fedcore.core.values import IfSet, Value

log = structlog.get_logger()


class Participation(Value):
    """Which sites' replies a round counted, and why the others were not."""

    counted: list[str]
    missing: dict[str, str]  # the reason, by site
    rejected: dict[str, str]
    staleness: dict[str, int] = Field(default_factory=dict)  # in an asynchronous round: versions behind, by site
    setbacks: Annotated[dict[str, Setbacks] | None, IfSet] = None  # by site


class Entry(Value):
    """The outcome of one step."""

    format: Literal[1] = 1
    result: BlobRef
    attendance: Participation | None = None  # if the step is a round
    passes: int = 0  # a loop's completed iterations

    @property
    def digest(self) -> str:
        return digest_of(pack(self))[:16]


class Committed(NamedTuple):
    sequence: int
    entry: Entry


class Journal:
    def __init__(self, js: JetStream, run: str) -> None:
        self._js, self._run = js, run

    async def read(self, key: str) -> Committed | None:
        stored = await self._js.last(subjects.JOURNAL, subjects.journal(self._run, key))
        return Committed(stored.sequence, unpack(Entry, stored.content)) if stored else None

    async def last_sequence(self) -> int:
        """Returns the sequence of the run's latest entry, or 0."""
        stored = await self._js.last(subjects.JOURNAL, subjects.journal(self._run, ">"))
        return stored.sequence if stored else 0

    async def entries(self) -> AsyncIterator[tuple[str, Committed]]:
        """Yields the entries with their keys, in commit order."""
        prefix = subjects.journal(self._run, "")
        async for stored in self._js.each(subjects.JOURNAL, f"{prefix}>"):
            yield stored.subject.removeprefix(prefix), Committed(stored.sequence, unpack(Entry, stored.content))

    async def commit(self, key: str, entry: Entry, after: Committed | None = None) -> Committed:
        """Appends `entry` if `after` is still the key's last entry.

        Returns the committed entry. Another replica may have written it first.
        """
        expected = after.sequence if after else 0
        while True:
            sequence = await self._js.put(subjects.journal(self._run, key), pack(entry), expected)
            committed = Committed(sequence, entry) if sequence else await self.read(key)
            if committed and committed.sequence > expected:
                log.info("committed", step=key, sequence=committed.sequence, digest=committed.entry.digest)
                prometheus.COMMITS.inc()
                return committed
            await asyncio.sleep(0.05)  # in a cluster, a concurrent write can hold the slot before it can be read
