"""The replies to one round: which are stored, which are rejected and why, and each one checked as it is read."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from typing import Generic

import structlog

from fedcore.bus.blobs import CHUNK, BlobRef, DamagedError
from fedcore.bus.codec import Encoded, MalformedError, ProtocolError, decode, unpack
from fedcore.bus.messages import MAX_ITEMS, Assignment, Failure, Reply, Setbacks
from fedcore.federation.run import Run
from fedcore.protocol.sums import check
from fedcore.protocol.tasks import R, Task

MAX_PAUSE = 300.0  # seconds before a site is asked again

log = structlog.get_logger()


class Replies(Generic[R]):
    def __init__(self, run: Run, task: Task[R], assignments: dict[str, Assignment]) -> None:
        self._run, self._task, self._assignments = run, task, assignments
        self.stored: dict[str, BlobRef] = {}
        self.rejected: dict[str, Failure] = {}  # a site that is asked again stays here until it sends a valid reply
        self.setbacks: dict[str, Setbacks] = {}
        self._sequences: dict[str, int] = {}  # by site: the stream's sequence of the reply that has been read
        self._rejected_at: dict[str, float] = {}
        self._asked_again = Counter[str]()

    def silent(self) -> list[str]:
        return [site for site in self._assignments if site not in self.stored and site not in self.rejected]

    def awaited(self) -> list[str]:
        """The sites that have not replied, and those that have been asked again."""
        return [site for site in self._assignments if site not in self._sequences]

    def retryable(self) -> list[str]:
        """The rejected sites that may yet send a valid reply."""
        cap = self._run.most_asks
        return [
            site
            for site, failure in self.rejected.items()
            if site not in self._sequences or (failure.may_pass and not (cap and self._asked_again[site] + 1 >= cap))
        ]

    def due_again(self) -> list[str]:
        """The rejected sites that it is time to ask again. The pause doubles with each try."""

        def is_due(site: str) -> bool:
            pause = min(2.0 ** min(self._asked_again[site] + 1, 16), MAX_PAUSE)
            return site in self._sequences and time.monotonic() - self._rejected_at[site] > pause

        return list(filter(is_due, self.retryable()))

    async def poll(self, sites: Iterable[str]) -> None:
        """Looks for the sites' replies, and sorts them into `stored` and `rejected` without fetching their blobs."""
        for site in sites:
            assignment = self._assignments[site]
            if (found := await self._run.hub.reply(site, assignment)) is None:
                continue
            self._sequences[site] = found.sequence
            try:
                reply = unpack(Reply, found.content, MAX_ITEMS)
                if reply.answers not in (None, assignment.digest):
                    raise DamagedError("It answers a task that the hub no longer has.")
                if isinstance(outcome := reply.outcome, BlobRef):
                    _check_envelope(outcome, assignment)
                if reply.setbacks:
                    self.setbacks[site] = reply.setbacks
            except MalformedError as error:
                outcome = _refusal(error)
            if isinstance(outcome, Failure):
                self._reject(site, outcome.model_copy(update={"message": outcome.message[:1000]}))
            else:
                self.stored[site] = outcome
                self.rejected.pop(site, None)

    async def discard(self, site: str) -> None:
        """Deletes a site's rejected reply, so that it can answer again. A newer reply is never touched."""
        self._asked_again[site] += 1
        uploads = self._run.hub.uploads(site, self._run.id)
        await uploads.drop(self._assignments[site].step, through=self._sequences.pop(site))

    async def valid(self, sites: Iterable[str]) -> AsyncIterator[tuple[str, R]]:
        """Yields the valid replies one at a time, in the order of the sites' names, and rejects the others."""
        zero = self._task.zero()

        def read(encoded: Encoded) -> R:
            reply = self._task.expanded(decode(self._task.reply_type(), encoded, MAX_ITEMS))
            if zero is not None:
                check(reply, zero)
            self._task.validate_reply(reply)
            return reply

        for site in sorted(sites):
            try:
                encoded = await self._run.hub.uploads(site, self._run.id).get(self.stored[site])
                reply = await asyncio.to_thread(read, encoded) if encoded.size > 4 * CHUNK else read(encoded)
            except MalformedError as error:
                del self.stored[site]
                self._reject(site, _refusal(error))
            else:
                yield site, reply

    def _reject(self, site: str, failure: Failure) -> None:
        log.warning("rejected a reply", site=site, step=self._assignments[site].step, reason=failure.message)
        self.rejected[site], self._rejected_at[site] = failure, time.monotonic()
        self._run.faults[site] = self._assignments[site].task, failure.message


def _check_envelope(ref: BlobRef, assignment: Assignment) -> None:
    if ref.scope != assignment.step:
        raise MalformedError("It belongs to another step.")
    if ref.size > assignment.most_bytes:
        raise MalformedError(f"It has {ref.size:,} bytes, and its task allows {assignment.most_bytes:,}.")


def _refusal(error: MalformedError) -> Failure:
    may_pass = isinstance(error, DamagedError | ProtocolError)
    return Failure(message=f"Its reply was rejected. {error!s:.500}", may_pass=may_pass)
