"""A run's decisions, each written once. Whoever writes first wins, and every later writer adopts that entry."""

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
    counted: list[str]
    missing: dict[str, str]  # why, by site
    rejected: dict[str, str]
    staleness: dict[str, int] = Field(default_factory=dict)  # in a flush: how many versions behind each counted one was
    setbacks: Annotated[dict[str, Setbacks] | None, IfSet] = None  # by site


class Entry(Value):
    format: Literal[1] = 1
    result: BlobRef
    attendance: Participation | None = None
    passes: int = 0  # how far a loop has come

    @property
    def digest(self) -> str:
        return digest_of(pack(self))[:16]


class Committed(NamedTuple):
    sequence: int
    entry: Entry


class Journal:
    def __init__(self, link: JetStream, run: str) -> None:
        self._link, self._run = link, run

    async def read(self, key: str) -> Committed | None:
        stored = await self._link.last(subjects.JOURNAL, subjects.journal(self._run, key))
        return Committed(stored.sequence, unpack(Entry, stored.content)) if stored else None

    async def last_sequence(self) -> int:
        """Of the run's latest entry, or 0."""
        stored = await self._link.last(subjects.JOURNAL, subjects.journal(self._run, ">"))
        return stored.sequence if stored else 0

    async def entries(self) -> AsyncIterator[tuple[str, Committed]]:
        """With their keys, in the order in which they were committed."""
        prefix, after = subjects.journal(self._run, ""), 0
        while stored := await self._link.first(subjects.JOURNAL, f"{prefix}>", after):
            after = stored.sequence
            yield stored.subject.removeprefix(prefix), Committed(after, unpack(Entry, stored.content))

    async def commit(self, key: str, entry: Entry, after: Committed | None = None) -> Committed:
        """Appends `entry` if `after` is still the key's last. Returns what stands, which may be a rival's."""
        expected = after.sequence if after else 0
        while True:
            sequence = await self._link.put(subjects.journal(self._run, key), pack(entry), expected)
            standing = Committed(sequence, entry) if sequence else await self.read(key)
            if standing and standing.sequence > expected:
                log.info("committed", step=key, sequence=standing.sequence, digest=standing.entry.digest)
                prometheus.COMMITS.inc()
                return standing
            await asyncio.sleep(0.05)  # in a cluster, a rival's write can hold the slot before it can be read
