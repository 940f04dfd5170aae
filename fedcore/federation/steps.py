"""`Federation`, the object that a workflow talks to.

Every call is a step with a key, and its outcome is journalled once. A coordinator keeps nothing else: it runs the
workflow from the top, and each step that is already in the journal returns at once.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from types import GenericAlias
from typing import Any, TypeVar

import structlog

from fedcore.bus.codec import decode, encode
from fedcore.bus.journal import Attendance, Committed, Entry
from fedcore.bus.values import Value
from fedcore.errors import FedcoreError
from fedcore.federation.presence import until_set
from fedcore.federation.rounds import Combine, Round, Terms
from fedcore.federation.run import Run, Stage
from fedcore.federation.site import seeded
from fedcore.federation.sums import Sum
from fedcore.federation.tasks import R, Task

T = TypeVar("T")
State = TypeVar("State", bound=Value)

log = structlog.get_logger()


class Federation:
    def __init__(self, run: Run, sites: Sequence[str] = (), prefix: str = "") -> None:
        self.sites = sorted(sites)
        self._run, self._prefix = run, prefix
        self._journal, self._kept = run.hub.journal(run.id), run.hub.kept(run.id)

    def among(self, sites: Sequence[str]) -> "Federation":
        return Federation(self._run, sites, self._prefix)

    def within(self, key: str) -> "Federation":
        return Federation(self._run, self.sites, f"{self._prefix}{key}.")

    def sampled(self) -> "Federation":
        """The share of sites that participation.fraction asks for, drawn from the seed and this place in the run."""
        size = self._run.spec.participation.sample_size(len(self.sites))
        chosen = seeded(self._run.spec.seed, self._prefix).permutation(len(self.sites))[:size]
        return self.among([self.sites[index] for index in chosen])

    def announce(self, stage: str, done: int = 0, total: int = 1) -> None:
        self._run.stage = Stage(stage, done, total)

    def mark_checks_passed(self) -> None:
        """From here on, the run holds work that is worth resuming."""
        self._run.checks_passed = True

    async def gathered(self) -> "Federation":
        """Waits for participation.sites sites to show up, and makes them the run's sites."""

        async def wait() -> list[str]:
            presence, wanted = self._run.presence, self._run.spec.participation.sites
            while len(presence.sites()) < wanted:
                self.announce("Waiting for the sites", len(presence.sites()), wanted)
                await until_set(presence.news, 1)
            return presence.sites()

        return self.among(await self.once("sites", list[str], wait))

    async def once(self, key: str, kind: type[T], decide: Callable[[], Awaitable[T]]) -> T:
        """A decision of the coordinator's own, which a replay must not take again."""
        key = self._prefix + key
        if committed := await self._journal.read(key):
            return await self._result(kind, committed)
        return await self._commit(key, kind, await decide())

    async def sum(self, key: str, task: Task[R]) -> R:
        zero = task.zero()
        if zero is None:
            raise TypeError(f"{type(task).__name__} cannot be summed, as it declares no zero().")

        async def add(replies: AsyncIterator[tuple[str, R]]) -> R:
            running = Sum(zero)
            async for _, reply in replies:
                running.add(reply)
            return running.total()

        return await self._round(key, task, task.reply_type(), add, optional=False)

    async def collect(self, key: str, task: Task[R], optional: bool = False) -> dict[str, R]:
        """Each site's reply by its name. An `optional` round needs no quorum."""

        async def keep(replies: AsyncIterator[tuple[str, R]]) -> dict[str, R]:
            return {site: reply async for site, reply in replies}

        by_site: Any = GenericAlias(dict, (str, task.reply_type()))
        return await self._round(key, task, by_site, keep, optional)

    async def attendance(self, key: str) -> Attendance:
        """Who counted in a round that has closed."""
        committed = await self._closed(self._prefix + key)
        assert committed.entry.attendance, f"{key} is not a round"
        return committed.entry.attendance

    async def loop(
        self,
        key: str,
        start: State,
        step: Callable[["Federation", State], Awaitable[State]],
        until: Callable[[State], bool],
    ) -> State:
        """Commits the state after each pass. A replay jumps to the last, so the passes before it can be deleted."""
        full_key = self._prefix + key
        last = await self._journal.read(full_key)
        state = await self._result(type(start), last) if last else start
        while True:
            passes = last.entry.passes if last else 0
            if passes:
                await self._kept.drop(f"{full_key}.{passes}.>")
                await self._kept.drop(f"{full_key}.after-{passes - 1}")
            if until(state):
                return state
            state = await step(self.within(f"{key}.{passes + 1}"), state)
            entry = Entry(
                result=await self._kept.put(f"{full_key}.after-{passes + 1}", encode(state)), passes=passes + 1
            )
            last = await self._journal.commit(full_key, entry, after=last)
            if last.entry != entry:
                state = await self._result(type(start), last)

    async def _round(self, key: str, task: Task[Any], kind: type[T], combine: Combine[T], optional: bool) -> T:
        full_key, parameters = self._prefix + key, encode(task)
        asked = f"{type(task).__name__}:{parameters.digest}"
        terms = await self.once(f"{key}.terms", Terms, lambda: self._terms(asked, optional))
        if terms.task != asked:
            raise FedcoreError(
                f"Step {full_key} began with another task than this code would send. "
                "Finish the run with the version of fedcore that began it, or start a new run."
            )
        is_open = await self._journal.read(full_key) is None
        if is_open and (outcome := await Round(self._run, full_key, task, terms).hold(parameters, combine)):
            combined, attendance = outcome
            result = await self._commit(full_key, kind, combined, attendance)
            log.info("closed a round", step=full_key, **attendance.model_dump())
        else:
            result = await self._result(kind, await self._closed(full_key))
        await self._run.hub.clear(self._run.id, full_key, terms.sites)  # on replay too: its closer may have died first
        return result

    async def _terms(self, task: str, optional: bool) -> Terms:
        participation = self._run.spec.participation
        quorum = 0 if optional else min(participation.quorum or len(self.sites), len(self.sites))
        return Terms(task=task, sites=self.sites, quorum=quorum, deadline=time.time() + participation.deadline_seconds)

    async def _closed(self, key: str) -> Committed:
        committed = await self._journal.read(key)
        assert committed, f"{key} has not closed"
        return committed

    async def _commit(self, key: str, kind: type[T], result: T, attendance: Attendance | None = None) -> T:
        entry = Entry(result=await self._kept.put(key, encode(result)), attendance=attendance)
        committed = await self._journal.commit(key, entry)
        return result if committed.entry == entry else await self._result(kind, committed)

    async def _result(self, kind: type[T], committed: Committed) -> T:
        return decode(kind, await self._kept.get(committed.entry.result))
