"""Journalled steps. A round takes two entries: its terms before it starts, and its outcome once it has closed."""

import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import GenericAlias
from typing import Any, NamedTuple, TypeVar

import structlog

from fedcore.bus.codec import Encoded, decode, encoded
from fedcore.bus.journal import Committed, Entry, Participation
from fedcore.bus.messages import Assignment, Masking, Notice
from fedcore.core.errors import OtherVersionError
from fedcore.federation.rounds import Round, Terms
from fedcore.federation.run import Run
from fedcore.protocol.federation import Combine
from fedcore.protocol.tasks import R, Task

T = TypeVar("T")

log = structlog.get_logger()


class Opened(NamedTuple):
    """A round whose terms are in the journal."""

    terms: Terms
    order: int  # the journal's sequence of those terms
    parameters: Encoded  # the task


class StepStore:
    """A run's steps as typed values: the journal's entries, and the blobs that they refer to."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.journal, self.kept = run.hub.journal(run.id), run.hub.kept(run.id)

    async def result(self, kind: type[T], committed: Committed) -> T:
        return decode(kind, await self.kept.get(committed.entry.result))

    async def commit(
        self, key: str, kind: type[T], result: T, participation: Participation | None = None
    ) -> tuple[T, Committed]:
        """Commits a step, and returns the committed result and entry. Another replica may have written them first."""
        entry = Entry(result=await self.kept.put(key, await encoded(result)), attendance=participation)
        committed = await self.journal.commit(key, entry)
        return result if committed.entry == entry else await self.result(kind, committed), committed

    async def open(
        self,
        key: str,
        task: Task[Any],
        sites: list[str],
        enough: int,
        quorum: int,
        excused: Collection[str] = (),
        masking: Masking | None = None,
    ) -> Opened:
        """Journals a round's terms, or finds them, and checks that this code asks what the round began with."""
        parameters = await encoded(task)
        asked = f"{task.task_name}:{parameters.digest}"
        if committed := await self.journal.read(f"{key}.terms"):
            terms = await self.result(Terms, committed)
        else:
            terms = Terms(
                task=asked,
                sites=sites,
                enough=enough,
                quorum=quorum,
                deadline=time.time() + self._run.spec.participation.deadline_seconds,
                excused=sorted(set(excused) & set(sites)),
                masking=masking,
            )
            terms, committed = await self.commit(f"{key}.terms", Terms, terms)
        if terms.task != asked:
            raise OtherVersionError(f"step {key} began with another task than it would send")
        return Opened(terms, committed.sequence, parameters)

    async def broadcast(self, key: str, task: Task[Any], opened: Opened) -> Assignment:
        """Stores the task where the sites can read it, and returns the assignment that refers to it."""
        run, spec = self._run, self._run.spec
        parameters = await run.hub.send_out(run.id, key, opened.parameters, opened.terms.sites, task.work == "census")
        return Assignment(
            run=run.id,
            step=key,
            order=opened.order,
            dataset=spec.dataset,
            classes=spec.classes,
            seed=spec.seed,
            task=task.task_name,
            parameters=parameters,
            most_bytes=task.most_bytes(),
            experiment=run.name,
            is_proposed=run.is_proposed,
            earlier_splits=run.earlier_splits,
            problem=spec.task,
            fold=run.fold,
            check=run.check,
        )

    async def tell_sites(self, closed: Committed) -> None:
        """Posts that a step has closed, so that a straggler drops its task and is in time for the next round."""
        await self._run.hub.post(self._run.id, Notice(closed_through=closed.sequence, still_open=self._run.still_open))


@dataclass(frozen=True)
class Call:
    """Which sites a round asks, and on what conditions."""

    sites: list[str]
    quorum: int
    excused: Collection[str]  # the sites that are not waited for while they are away
    staged: Sequence[Mapping[str, str]] = ()  # steps by site, whose staged state the sites are to recall or keep
    masking: Masking | None = None
    expected: Task[Any] | None = None  # declares the replies, if they differ from the task's own, as masked ones do
    earlier: Participation | None = None  # of an earlier round, whose missing sites count as missing here
    caveat: str = ""  # added to the message if the quorum is not reached
    is_brief: bool = False  # a brief round does not count towards progress

    def recalled_by(self, site: str) -> list[str]:
        return [steps[site] for steps in self.staged if site in steps]


class RoundRunner:
    """Holds rounds as journalled steps."""

    def __init__(self, run: Run) -> None:
        self._run, self._steps = run, StepStore(run)

    async def ask(
        self, key: str, task: Task[Any], call: Call, kind: type[T], combine: Combine[T]
    ) -> tuple[T, Participation]:
        """Holds a round, or replays it. Only the result of `combine` is journalled, and it may be called again."""
        run, steps, expected = self._run, self._steps, call.expected or task
        # Each replica draws its own nonce for a pairing, so the journalled terms decide which one is used.
        undecided = call.masking if call.masking and call.masking.pairing else None
        opened = await steps.open(key, task, call.sites, len(call.sites), call.quorum, call.excused, undecided)
        masking, outcome = opened.terms.masking or call.masking, None
        if (committed := await steps.journal.read(key)) is None:
            shared = await steps.broadcast(key, task, opened)
            shared = shared.model_copy(update={"masking": masking, "most_bytes": expected.most_bytes()})
            asks = {site: shared.model_copy(update={"counted": call.recalled_by(site)}) for site in opened.terms.sites}
            outcome = await Round(run, key, expected, opened.terms, asks, call.caveat, call.is_brief).hold(combine)
        if outcome:
            result, committed = await steps.commit(key, kind, outcome[0], _after(call.earlier, outcome[1]))
            log.info("closed a round", step=key, **outcome[1].model_dump(exclude_defaults=True))
        else:
            committed = committed or await steps.journal.read(key)
            assert committed, "another coordinator closed it"
            result = await steps.result(kind, committed)
        assert committed.entry.attendance
        run.note(task.task_name, committed.entry.attendance, opened.terms.excused)
        await steps.tell_sites(committed)  # on replay too, as whoever closed it may have died before this
        await run.hub.clear(run.id, key, opened.terms.sites)
        return result, committed.entry.attendance

    async def collect(self, key: str, task: Task[R], call: Call) -> tuple[dict[str, R], Participation]:
        by_site: Any = GenericAlias(dict, (str, task.reply_type()))
        return await self.ask(key, task, call, by_site, replies_by_site)

    async def terms(self, key: str) -> Terms | None:
        """The terms of a round that has been opened."""
        committed = await self._steps.journal.read(f"{key}.terms")
        return await self._steps.result(Terms, committed) if committed else None

    async def give_up(self, key: str, steps: list[str], sites: list[str]) -> None:
        """Journals that an attempt is abandoned, and ends those of its `steps` that are still open."""
        _, committed = await self._steps.commit(f"{key}.given-up", type(None), None)
        await self._steps.tell_sites(committed)
        for step in steps:
            await self._run.hub.clear(self._run.id, step, sites)

    async def is_given_up(self, key: str) -> bool:
        return await self._steps.journal.read(f"{key}.given-up") is not None


async def replies_by_site(replies: AsyncIterator[tuple[str, R]]) -> dict[str, R]:
    return {site: reply async for site, reply in replies}


def _after(earlier: Participation | None, now: Participation) -> Participation:
    """Adds the sites that an earlier round of the same secure sum missed or rejected."""
    if earlier is None:
        return now
    absent = {"missing": earlier.missing | now.missing, "rejected": earlier.rejected | now.rejected}
    return now.model_copy(update=absent)
