"""Which sites may read each run. The coordinator records it, and each doorkeeper turns it into allow lists.

A site is invited when the hub first asks it anything, and may then read the run's proposal and notice. It may read
what the run broadcasts, such as the model, only once it takes part: a site that refuses the run never does.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import Field

from fedcore.bus import subjects
from fedcore.bus.link import Link
from fedcore.bus.register import Register, parse
from fedcore.values import Value

IN_FORCE_WITHIN = 3.0  # seconds. After that the run goes on, and a site at a node that lags tries again by itself.


class Participants(Value):
    format: Literal[1] = 1
    run: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
    invited: list[str] = Field(default_factory=list)
    taking_part: list[str] = Field(default_factory=list)


class Grants:
    """The stored `Participants` of the runs that are under way."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def extend(self, run: str, invited: Collection[str], taking_part: Collection[str] = ()) -> int | None:
        """Adds sites to a run. Returns the new record's sequence, or None if the stored one has them all."""
        subject = subjects.participants(run)
        while True:
            stored = await self._link.last(subjects.SITES, subject)
            before = parse(Participants, stored) if stored else Participants(run=run)
            after = Participants(
                run=run,
                invited=sorted({*before.invited, *invited, *taking_part}),
                taking_part=sorted({*before.taking_part, *taking_part}),
            )
            if after == before:
                return None
            content = after.model_dump_json().encode()
            if sequence := await self._link.put(subject, content, stored.sequence if stored else 0):
                return sequence

    async def until_in_force(self, sequence: int) -> None:
        """Waits briefly for every node of the broker. One without a doorkeeper is not waited for."""
        with suppress(TimeoutError):
            async with asyncio.timeout(IN_FORCE_WITHIN):
                while any(door.applied < sequence for door in await Register(self._link).doors()):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def retire(self, ended: Participants) -> None:
        """Removes a run that has ended. Each of its sites is first left word, so that one that is away can tidy up."""
        for site in ended.invited:
            await self._link.put(subjects.ended(site, ended.run), b"ended", after=0)
        await self._link.purge(subjects.SITES, subjects.participants(ended.run))
