"""One round: send a task to some sites, wait, check the replies and combine them.

It closes when every site has answered, or at its deadline once a quorum has. It writes nothing down, so a coordinator
that takes over just holds it again, and finds the replies that are already stored.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar

from fedcore.bus.blobs import Parcel
from fedcore.bus.codec import Encoded, MalformedError, decode
from fedcore.bus.hub import UPLOAD_CAP
from fedcore.bus.journal import Attendance
from fedcore.bus.messages import Assignment, Failure
from fedcore.bus.values import Value
from fedcore.errors import FedcoreError, InputError, listing
from fedcore.federation.presence import until_set
from fedcore.federation.run import Run
from fedcore.federation.sums import check
from fedcore.federation.tasks import R, Task

T = TypeVar("T")
Combine = Callable[[AsyncIterator[tuple[str, Any]]], Awaitable[T]]
SWEEP = 1.0  # seconds between looks at every slot, in case a site's word that it had replied was lost


class Terms(Value):
    """Journalled before a round starts, so that a restart changes neither what is asked, of whom, nor by when."""

    task: str  # its name and digest
    sites: list[str]
    quorum: int
    deadline: float  # seconds since the epoch


class Round(Generic[R]):
    def __init__(self, run: Run, key: str, task: Task[R], terms: Terms) -> None:
        self._run, self._key, self._task, self._terms = run, key, task, terms
        self._replies: dict[str, Parcel] = {}
        self._rejected: dict[str, Failure] = {}

    async def hold(self, parameters: Encoded, combine: Combine[T]) -> tuple[T, Attendance] | None:
        """None if another coordinator closed the round first."""
        await self._look_for_replies(self._silent())
        await self._forget_rejections()  # whatever failed at a site may have been put right since
        await self._assign(parameters)
        while await self._wait_until_closable():
            combined = await combine(self._valid_replies())
            if len(self._replies) >= self._terms.quorum:
                reasons = {site: failure.message for site, failure in sorted(self._rejected.items())}
                return combined, Attendance(counted=sorted(self._replies), missing=self._silent(), rejected=reasons)
        return None

    def _silent(self) -> list[str]:
        return [site for site in self._terms.sites if site not in self._replies and site not in self._rejected]

    async def _forget_rejections(self) -> None:
        for site in self._rejected:
            await self._run.hub.uploads(site, self._run.id).drop(self._key)
        self._rejected.clear()

    async def _assign(self, parameters: Encoded) -> None:
        run, spec = self._run, self._run.spec
        assignment = Assignment(
            run=run.id,
            step=self._key,
            dataset=spec.dataset,
            classes=spec.classes,
            seed=spec.seed,
            task=type(self._task).__name__,
            parameters=await run.hub.broadcast(run.id).put(self._key, parameters),
        )
        for site in self._silent():
            await run.hub.assign(site, assignment)

    async def _wait_until_closable(self) -> bool:
        run, terms, swept = self._run, self._terms, time.monotonic()
        while True:
            news, is_late = run.presence.news, time.time() >= terms.deadline
            progress = {site: run.presence.progress(site, run.id, self._key) for site in self._silent()}
            if is_late or time.monotonic() - swept > SWEEP or len(terms.sites) - len(self._rejected) < terms.quorum:
                if await run.hub.journal(run.id).read(self._key):
                    return False
                await self._look_for_replies(self._silent())
                swept = time.monotonic()
            else:
                await self._look_for_replies([site for site, share in progress.items() if share == 1])
            if len(terms.sites) - len(self._rejected) < terms.quorum:
                failure = self._failure()
                await self._forget_rejections()
                raise failure
            silent = self._silent()
            run.stage.current = max(
                run.stage.current, 1 - sum(1 - progress[site] for site in silent) / len(terms.sites)
            )
            closable = not silent or (is_late and len(self._replies) >= terms.quorum)
            run.stage.waiting = self._waiting() if is_late and not closable else None
            if closable:
                return True
            await until_set(news, SWEEP if is_late else min(SWEEP, terms.deadline - time.time()))

    async def _look_for_replies(self, sites: list[str]) -> None:
        for site in sites:
            try:
                reply = await self._run.hub.reply(site, self._run.id, self._key)
            except MalformedError as error:
                self._rejected[site] = Failure(message=str(error))
                continue
            if reply and isinstance(reply.outcome, Failure):
                self._rejected[site] = Failure(message=reply.outcome.message[:1000], bad_input=reply.outcome.bad_input)
            elif reply and isinstance(reply.outcome, Parcel):
                self._replies[site] = reply.outcome

    async def _valid_replies(self) -> AsyncIterator[tuple[str, R]]:
        """One at a time and by name, whatever order they came in."""
        zero = self._task.zero()
        for site, parcel in sorted(self._replies.items()):
            try:
                if parcel.scope != self._key or sum(parcel.sizes.values()) > UPLOAD_CAP:
                    raise MalformedError("It belongs to another step, or is too large.")
                reply = decode(self._task.reply_type(), await self._run.hub.uploads(site, self._run.id).get(parcel))
                if zero is not None:
                    check(reply, zero)
            except MalformedError as error:
                del self._replies[site]
                self._rejected[site] = Failure(message=f"Its reply was rejected: {error}")
            else:
                yield site, reply

    def _waiting(self) -> str:
        absent = listing(map(self._run.presence.describe, self._silent()))
        return (
            f"Step {self._key} is waiting: {len(self._replies)} of {self._terms.quorum} needed sites replied. {absent}."
        )

    def _failure(self) -> FedcoreError:
        sites_by_reason: dict[str, list[str]] = {}
        for site, failure in sorted(self._rejected.items()):
            sites_by_reason.setdefault(failure.message, []).append(site)
        kind = InputError if all(failure.bad_input for failure in self._rejected.values()) else FedcoreError
        return kind(
            f"Step {self._key} needs {self._terms.quorum} of {len(self._terms.sites)} sites, and cannot have them.\n"
            + "\n".join(f"{listing(sites)}: {reason}" for reason, sites in sites_by_reason.items())
        )
