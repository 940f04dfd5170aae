"""One round: send tasks to some sites, wait, check the replies and combine them.

It closes when it has enough replies, or with a quorum once nobody is left to wait for or its deadline has passed. It
journals nothing, so a coordinator that takes over just holds it again, and finds the replies already stored.
"""

import asyncio
import time
from typing import Annotated, Generic, TypeVar

from fedcore.bus import streams
from fedcore.bus.journal import Participation
from fedcore.bus.messages import Assignment, Masking
from fedcore.core.aio import until_set
from fedcore.core.errors import FedcoreError, InputError, QuorumError, by_reason
from fedcore.core.values import IfSet, Value
from fedcore.federation.replies import Replies
from fedcore.federation.run import Run
from fedcore.protocol.federation import Combine
from fedcore.protocol.tasks import R, Task

T = TypeVar("T")
TICK = 0.25
SWEEP = 1.0  # seconds between polls of every awaited site, in case the heartbeat that announced a reply was lost
PER_SITE = 0.0002  # seconds of rest after each poll, so that watching a thousand sites does not take a whole core
GRACE = 30.0  # seconds by which a deadline is extended, at most, if it passed while no coordinator held the round


class Terms(Value):
    """What a round asks, of which sites and by when. They are journalled first, so that a restart changes none."""

    task: str  # its name and digest
    sites: list[str]
    enough: int  # replies with which it closes at once
    quorum: int
    deadline: float  # seconds since the epoch
    excused: list[str]  # the sites that are not waited for while they are away
    masking: Annotated[Masking | None, IfSet] = None  # None if the sum is plain, or if earlier steps settle its masks


class Round(Generic[R]):
    def __init__(
        self,
        run: Run,
        key: str,
        task: Task[R],
        terms: Terms,
        assignments: dict[str, Assignment],
        caveat: str = "",
        is_brief: bool = False,
    ) -> None:
        self._caveats, self._is_brief = [caveat] if caveat else [], is_brief
        self._run, self._key, self._terms, seals = run, key, terms, run.data_seals
        self._assignments = {s: one.model_copy(update={"data_seal": seals.get(s)}) for s, one in assignments.items()}
        self._replies = Replies(run, task, self._assignments)
        self._deadline = terms.deadline
        self._asked_at: dict[str, float] = {}

    async def hold(self, combine: Combine[T]) -> tuple[T, Participation] | None:
        """Returns the combined replies and who took part, or None if another coordinator closed the round first."""
        replies, self._run.is_replaying = self._replies, False
        await replies.poll(self._assignments)
        for site in replies.silent():
            await self._ask(site)
        if time.time() > self._deadline:
            self._deadline = time.time() + min(GRACE, self._run.spec.participation.deadline_seconds)
        while await self._wait_until_closable():
            chosen = self._chosen()
            combined = await combine(replies.valid(chosen))
            # Reading the replies may have rejected some. If others must take their place, all are combined again.
            if set(self._chosen()) <= set(chosen) and self._is_closable():
                self._run.stage.waiting, self._run.awaited = None, []
                missing = {site: self._run.presence.describe(site, self._run.id, "was") for site in replies.silent()}
                rejected = {site: failure.message for site, failure in sorted(replies.rejected.items())}
                counted, setbacks = sorted(self._chosen()), dict(sorted(replies.setbacks.items())) or None
                return combined, Participation(counted=counted, missing=missing, rejected=rejected, setbacks=setbacks)
        return None

    def _chosen(self) -> list[str]:
        """The replies that count. The oldest tasks come first, so that fast sites do not crowd out a slow one."""
        by_age = sorted(self._replies.stored, key=lambda site: (self._assignments[site].order, site))
        return by_age[: self._terms.enough]

    def _is_closable(self) -> bool:
        terms, count = self._terms, len(self._replies.stored)
        expected = (s for s in self._replies.silent() if not (s in terms.excused and self._run.is_out_of_reach(s)))
        return count >= terms.enough or (count >= terms.quorum and (self._is_late() or not any(expected)))

    def _is_late(self) -> bool:
        return time.time() >= self._deadline

    async def _wait_until_closable(self) -> bool:
        """Returns True once the round can close, or False if another coordinator has closed it."""
        run, replies, swept = self._run, self._replies, time.monotonic()
        sweep = SWEEP * max(1, len(self._assignments) / 100)
        while True:
            changed = run.presence.changed
            await replies.poll([site for site in replies.awaited() if self._progress(site) == 1])
            if time.monotonic() - swept > sweep or (self._is_closable() and len(replies.stored) < self._terms.enough):
                if await run.hub.journal(run.id).read(self._key):
                    return False
                await replies.poll(replies.awaited())
                await self._resend_lost_tasks()
                swept = time.monotonic()
            if self._is_closable():
                return True
            await self._restore_quorum()
            done = len(self._assignments) - sum(1 - self._progress(site) for site in replies.silent())
            run.position, run.awaited = (self._key, done), replies.awaited()
            if not self._is_brief:
                run.stage.current = max(run.stage.current, min(1, done / self._terms.enough))
            await asyncio.sleep(PER_SITE * len(self._assignments))
            await until_set(changed, TICK)

    async def _restore_quorum(self) -> None:
        """Asks failed sites again if the round cannot do without them, and says for whom it waits."""
        replies, quorum = self._replies, self._terms.quorum
        if len(replies.stored) + len(replies.silent()) + len(replies.retryable()) < quorum:
            # Whatever failed before this coordinator came may have been fixed since.
            if not (inherited := [site for site in replies.rejected if site not in self._asked_at]):
                raise self._failure()
            for site in inherited:
                await self._ask_again(site)
        healthy = [site for site in replies.awaited() if not self._run.presence.trouble(site, self._run.id)]
        is_stuck = len(replies.stored) + (0 if self._is_late() else len(healthy)) < quorum
        self._run.stage.waiting = self._waiting() if is_stuck else None
        for site in replies.due_again() if is_stuck else []:
            await self._ask_again(site)

    async def _resend_lost_tasks(self) -> None:
        """Asks idle sites again. A queue redelivers a task after ACK_WAIT, so a site idle for longer has none."""
        for site in self._replies.awaited():
            if min(self._run.presence.idle_for(site), time.monotonic() - self._asked_at[site]) > 1.5 * streams.ACK_WAIT:
                await self._run.hub.withdraw(site, self._assignments[site])
                await self._ask(site)

    async def _ask_again(self, site: str) -> None:
        await self._replies.discard(site)
        await self._run.hub.withdraw(site, self._assignments[site])
        await self._ask(site)

    async def _ask(self, site: str) -> None:
        await self._run.hub.assign(site, self._assignments[site])
        self._asked_at[site] = time.monotonic()

    def _progress(self, site: str) -> float:
        return self._run.presence.progress(site, self._run.id, self._assignments[site].step)

    def _describe(self, site: str, awaited: set[str]) -> str:
        if site in awaited or self._run.presence.is_away(site):
            return self._run.presence.describe(site, self._run.id)
        return self._replies.rejected[site].message

    def _waiting(self) -> str:
        stored, awaited, stage = self._replies.stored, set(self._replies.awaited()), self._run.stage
        reasons = by_reason({site: self._describe(site, awaited) for site in self._assignments if site not in stored})
        replied = f"{len(stored)} of {self._terms.quorum} needed sites replied"
        return f"{stage.title or 'The run'} is waiting: {replied}. {' '.join([*reasons, *self._caveats])}"

    def _failure(self) -> FedcoreError:
        rejected = self._replies.rejected
        reasons = by_reason({site: failure.message for site, failure in rejected.items()})
        needs = f"Step {self._key} needs {self._terms.quorum} of {len(self._assignments)} sites, and cannot have them."
        message = "\n".join([needs, *reasons, *self._caveats])
        if all(failure.bad_input for failure in rejected.values()):
            return InputError(message)
        return QuorumError(message, (failure.code for failure in rejected.values()))
