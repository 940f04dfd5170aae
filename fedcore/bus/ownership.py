"""Access control for runs: which submitters own or share each run, and which sites may read it.

Submitters are identified by their keys, so a name that is revoked and added again inherits nothing. A run's `Ownership`
outlasts the run, as its sites can still be asked about its model. A run without one belongs to the hub's administrator.

The coordinator records a run's `Participants`, and each doorkeeper turns them into allow lists. A site is invited when
the hub first asks it anything, and may then read the run's proposal and notice. It may read what the run broadcasts,
such as the model, only once it takes part: a site that refuses the run never does.
"""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from typing import Literal

from pydantic import Field

from fedcore.bus import subjects
from fedcore.bus.blobs import BlobRef
from fedcore.bus.codec import pack, unpack
from fedcore.bus.jetstream import JetStream
from fedcore.bus.messages import RunId
from fedcore.bus.register import Register, parse
from fedcore.bus.signing import Key
from fedcore.core.values import Value

Rights = Literal["steer", "read", "none"]
IN_FORCE_WITHIN = 3.0  # seconds. After that the run goes on, and a site at a lagging node retries by itself.


class Person(Value):
    """A submitter who owns a run, or with whom it is shared."""

    name: str
    key: Key
    is_read_only: bool = False


class Ownership(Value):
    format: Literal[1] = 1
    owner: Person | None = None  # None for the hub's administrator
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
    upload: BlobRef | None


class Owners:
    """The stored `Ownership` of each run, and each submitter's drafts."""

    def __init__(self, js: JetStream) -> None:
        self._js = js

    async def of(self, run: str) -> Ownership:
        stored = await self._js.last(subjects.SITES, subjects.ownership(run))
        return parse(Ownership, stored) if stored else Ownership()

    async def assign(self, run: str, owner: Person | None) -> None:
        """Records the run's owner, unless it already has a record."""
        await self._js.put(subjects.ownership(run), Ownership(owner=owner).model_dump_json().encode(), after=0)

    async def share(self, run: str, name: str, person: Person | None) -> None:
        """Replaces the share under that name. With no `person`, it only removes the share."""
        while True:
            stored = await self._js.last(subjects.SITES, subjects.ownership(run))
            before = parse(Ownership, stored) if stored else Ownership()
            people = [one for one in before.shared_with if one.name != name] + ([person] if person else [])
            content = before.model_copy(update={"shared_with": people}).model_dump_json().encode()
            if await self._js.put(subjects.ownership(run), content, stored.sequence if stored else 0):
                return

    async def forget(self, run: str) -> None:
        await self._js.purge(subjects.SITES, subjects.ownership(run))

    async def add_draft(self, key: str, draft: Draft) -> None:
        await self._js.put(subjects.draft(key, draft.run), pack(draft))

    async def draft(self, key: str, run: str) -> Draft | None:
        stored = await self._js.last(subjects.SITES, subjects.draft(key, run))
        return unpack(Draft, stored.content) if stored else None

    async def drafts(self, key: str) -> AsyncIterator[Draft]:
        async for stored in self._js.each(subjects.SITES, subjects.draft(key, "*")):
            yield unpack(Draft, stored.content)

    async def drop_draft(self, key: str, run: str) -> None:
        await self._js.purge(subjects.SITES, subjects.draft(key, run))


class Participants(Value):
    """The sites that may read a run's proposal and notice (`invited`), and its broadcast too (`taking_part`)."""

    format: Literal[1] = 1
    run: RunId
    invited: list[str] = Field(default_factory=list)
    taking_part: list[str] = Field(default_factory=list)


class Grants:
    """The stored `Participants` of the runs that are under way."""

    def __init__(self, js: JetStream) -> None:
        self._js = js

    async def extend(self, run: str, invited: Collection[str], taking_part: Collection[str] = ()) -> int | None:
        """Adds sites to a run. Returns the new record's sequence, or None if the stored one has them all."""
        subject = subjects.participants(run)
        while True:
            stored = await self._js.last(subjects.SITES, subject)
            before = parse(Participants, stored) if stored else Participants(run=run)
            after = Participants(
                run=run,
                invited=sorted({*before.invited, *invited, *taking_part}),
                taking_part=sorted({*before.taking_part, *taking_part}),
            )
            if after == before:
                return None
            content = after.model_dump_json().encode()
            if sequence := await self._js.put(subject, content, stored.sequence if stored else 0):
                return sequence

    async def until_in_force(self, sequence: int) -> None:
        """Waits briefly until every broker node has applied a record. A node without a doorkeeper is not awaited."""
        with suppress(TimeoutError):
            async with asyncio.timeout(IN_FORCE_WITHIN):
                while any(node.applied < sequence for node in await Register(self._js).nodes()):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def retire(self, ended: Participants) -> None:
        """Removes an ended run's grants. Each site is first left a marker, so that an offline one can clean up."""
        for site in ended.invited:
            await self._js.put(subjects.ended(site, ended.run), b"ended", after=0)
        await self._js.purge(subjects.SITES, subjects.participants(ended.run))
