"""A run's steps as typed values: the journal's entries, and the blobs that they refer to."""

import asyncio
import time
from collections.abc import Collection
from typing import Any, NamedTuple, TypeVar

from fedcore.bus.codec import Encoded, decode, encode
from fedcore.bus.journal import Attendance, Committed, Entry
from fedcore.bus.messages import Assignment, Notice
from fedcore.errors import OtherVersionError
from fedcore.federation.rounds import Terms
from fedcore.federation.run import Run
from fedcore.federation.tasks import Task

T = TypeVar("T")


class Opened(NamedTuple):
    terms: Terms
    order: int
    parameters: Encoded


class Records:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.journal, self.kept = run.hub.journal(run.id), run.hub.kept(run.id)

    async def result(self, kind: type[T], committed: Committed) -> T:
        return decode(kind, await self.kept.get(committed.entry.result))

    async def commit(
        self, key: str, kind: type[T], result: T, attendance: Attendance | None = None
    ) -> tuple[T, Committed]:
        """What stands, which may be a rival's."""
        entry = Entry(result=await self.kept.put(key, await encoded(result)), attendance=attendance)
        committed = await self.journal.commit(key, entry)
        return result if committed.entry == entry else await self.result(kind, committed), committed

    async def open(
        self, key: str, task: Task[Any], sites: list[str], enough: int, quorum: int, excused: Collection[str] = ()
    ) -> Opened:
        """Journals a round's terms, or finds them, and checks that this code asks what the round began with."""
        parameters = await encoded(task)
        asked = f"{task.task_name}:{parameters.digest}"
        if committed := await self.journal.read(f"{key}.terms"):
            terms = await self.result(Terms, committed)
        else:
            deadline = time.time() + self._run.spec.participation.deadline_seconds
            excused = sorted(set(excused) & set(sites))
            terms = Terms(task=asked, sites=sites, enough=enough, quorum=quorum, deadline=deadline, excused=excused)
            terms, committed = await self.commit(f"{key}.terms", Terms, terms)
        if terms.task != asked:
            raise OtherVersionError(f"step {key} began with another task than it would send")
        return Opened(terms, committed.sequence, parameters)

    async def broadcast(self, key: str, task: Task[Any], opened: Opened) -> Assignment:
        run, spec = self._run, self._run.spec
        return Assignment(
            run=run.id,
            step=key,
            order=opened.order,
            dataset=spec.dataset,
            classes=spec.classes,
            seed=spec.seed,
            task=task.task_name,
            parameters=await run.hub.send_out(
                run.id, key, opened.parameters, opened.terms.sites, task.work == "census"
            ),
            most_bytes=task.most_bytes(),
            experiment=run.name,
            is_proposed=run.is_proposed,
        )

    async def tell_sites(self, closed: Committed) -> None:
        """So that a straggler drops what it is computing, and is in time for the next round."""
        await self._run.hub.post(self._run.id, Notice(closed_through=closed.sequence, still_open=self._run.still_open))


async def encoded(value: object) -> Encoded:
    """Off the event loop: hashing a large model there would let the lease lapse."""
    return await asyncio.to_thread(encode, value)
