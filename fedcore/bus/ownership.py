"""Whose each run is. Submitters are known by their keys, so a name that is revoked and added again inherits nothing.

A run's record outlasts the run, as its sites can still be asked about its model. A run without one is the keeper's.
"""

from collections.abc import AsyncIterator
from typing import Literal

from pydantic import Field

from fedcore.bus import subjects
from fedcore.bus.blobs import Parcel
from fedcore.bus.codec import pack, unpack
from fedcore.bus.link import Link
from fedcore.bus.register import parse
from fedcore.bus.signing import Key
from fedcore.values import Value

Rights = Literal["steer", "read", "none"]


class Person(Value):
    name: str
    key: Key
    is_read_only: bool = False


class Ownership(Value):
    format: Literal[1] = 1
    owner: Person | None = None  # None for the hub's keeper
    shared_with: list[Person] = Field(default_factory=list)

    def is_owned_by(self, key: str) -> bool:
        return self.owner is not None and self.owner.key == key

    def lets_read(self, key: str) -> bool:
        return self.is_owned_by(key) or any(person.key == key for person in self.shared_with)

    def lets_steer(self, key: str) -> bool:
        return self.is_owned_by(key) or any(one.key == key and not one.is_read_only for one in self.shared_with)


class Draft(Value):
    """A run that has its id, and whose submitter is still uploading its files."""

    format: Literal[1] = 1
    run: str
    name: str
    upload: Parcel | None


class Owners:
    """The stored `Ownership` of each run, and each submitter's drafts."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def of(self, run: str) -> Ownership:
        stored = await self._link.last(subjects.SITES, subjects.ownership(run))
        return parse(Ownership, stored) if stored else Ownership()

    async def assign(self, run: str, owner: Person | None) -> None:
        """Does nothing if the run already has a record."""
        await self._link.put(subjects.ownership(run), Ownership(owner=owner).model_dump_json().encode(), after=0)

    async def share(self, run: str, name: str, person: Person | None) -> None:
        """Replaces whatever was shared under that name. With no `person`, it only takes that away."""
        while True:
            stored = await self._link.last(subjects.SITES, subjects.ownership(run))
            before = parse(Ownership, stored) if stored else Ownership()
            people = [one for one in before.shared_with if one.name != name] + ([person] if person else [])
            content = before.model_copy(update={"shared_with": people}).model_dump_json().encode()
            if await self._link.put(subjects.ownership(run), content, stored.sequence if stored else 0):
                return

    async def forget(self, run: str) -> None:
        await self._link.purge(subjects.SITES, subjects.ownership(run))

    async def add_draft(self, key: str, draft: Draft) -> None:
        await self._link.put(subjects.draft(key, draft.run), pack(draft))

    async def draft(self, key: str, run: str) -> Draft | None:
        stored = await self._link.last(subjects.SITES, subjects.draft(key, run))
        return unpack(Draft, stored.content) if stored else None

    async def drafts(self, key: str) -> AsyncIterator[Draft]:
        async for stored in self._link.each(subjects.SITES, subjects.draft(key, "*")):
            yield unpack(Draft, stored.content)

    async def drop_draft(self, key: str, run: str) -> None:
        await self._link.purge(subjects.SITES, subjects.draft(key, run))
