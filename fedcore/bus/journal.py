"""A run's decisions, each written once. Whoever writes first wins, and every later writer adopts that entry."""

from typing import Literal, NamedTuple

from fedcore.bus import subjects
from fedcore.bus.blobs import Parcel
from fedcore.bus.codec import pack, unpack
from fedcore.bus.link import Link
from fedcore.bus.values import Value


class Attendance(Value):
    counted: list[str]
    missing: list[str]
    rejected: dict[str, str]  # why, by site


class Entry(Value):
    format: Literal[1] = 1
    result: Parcel
    attendance: Attendance | None = None
    passes: int = 0  # how far a loop has come


class Committed(NamedTuple):
    sequence: int
    entry: Entry


class Journal:
    def __init__(self, link: Link, run: str) -> None:
        self._link, self._run = link, run

    async def read(self, key: str) -> Committed | None:
        stored = await self._link.last(subjects.JOURNAL, subjects.journal(self._run, key))
        return Committed(stored.sequence, unpack(Entry, stored.content)) if stored else None

    async def commit(self, key: str, entry: Entry, after: Committed | None = None) -> Committed:
        """Appends `entry` if `after` is still the key's last. Returns what stands, which may be a rival's."""
        sequence = await self._link.put(subjects.journal(self._run, key), pack(entry), after.sequence if after else 0)
        standing = Committed(sequence, entry) if sequence else await self.read(key)
        assert standing, "the journal denies purges, so a taken slot stays taken"
        return standing
