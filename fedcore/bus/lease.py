"""The lease that elects one coordinator for a run. It is the run's status, rewritten by compare-and-set.

No clocks are compared: another replica takes over once it has itself seen the status unchanged for `TERM`. The lease
only avoids duplicate work. The journal's compare-and-set is what keeps a stale coordinator from doing harm.
"""

import asyncio
import time

from fedcore.bus.messages import Holder, RunStatus
from fedcore.bus.runs import Reported, Runs

TERM = 5.0  # seconds for which a lease lasts without a renewal
RENEW_EVERY = 1.0


class LeaseLostError(Exception):
    """Another coordinator has taken the lease."""


class Lease:
    def __init__(self, runs: Runs, run: str, holder: Holder) -> None:
        self._runs, self._run, self._holder = runs, run, holder
        self._seen: Reported | None = None
        self._seen_since = self._renewed = -TERM
        self._renewal = asyncio.Event()  # set, and replaced, at each renewal
        self._may_succeed_itself = True  # whether a holder of the same name may be this replica before its restart

    @property
    def status(self) -> RunStatus:
        return self._seen.status if self._seen else RunStatus()

    async def look(self) -> RunStatus:
        """Reads the status, and notes since when it has been unchanged."""
        latest = await self._runs.status(self._run)
        if self._seen is None or latest.sequence != self._seen.sequence:
            # If it changes under another token, a holder of the same name is alive, and not our dead predecessor.
            self._may_succeed_itself &= self._seen is None
            self._seen, self._seen_since = latest, time.monotonic()
        return latest.status

    def is_free(self, for_at_least: float = 0) -> bool:
        """Whether the lease could be taken at the last `look`. `for_at_least` lets a less busy replica go first."""
        holder, still = self.status.holder, time.monotonic() - self._seen_since
        if holder == self._holder or (holder and holder.name == self._holder.name and self._may_succeed_itself):
            return True
        return still >= for_at_least + (TERM if holder else 0)

    async def hold(self, status: RunStatus) -> None:
        """Takes or renews the lease, if a renewal is due or the status has changed."""
        status = status.model_copy(update={"holder": self._holder, "written": self.status.written})
        if status != self.status or time.monotonic() - self._renewed > RENEW_EVERY:
            began = time.monotonic()
            await self._write(status)
            self._renewed = began
            renewed, self._renewal = self._renewal, asyncio.Event()
            renewed.set()

    async def release(self, status: RunStatus) -> None:
        self._renewed = -TERM
        await self._write(status.model_copy(update={"holder": None}))

    async def until_held(self) -> None:
        """Blocks a coordinator that may have been replaced, until it has renewed the lease."""
        while time.monotonic() - self._renewed > TERM - RENEW_EVERY:
            await self._renewal.wait()

    async def _write(self, status: RunStatus) -> None:
        status = status.model_copy(update={"written": time.time()})
        self._may_succeed_itself = False
        while not (sequence := await self._runs.report(self._run, status, self._seen.sequence if self._seen else 0)):
            current = await self.look()
            if current == status:  # the write succeeded, and its response was lost
                return
            if current.holder != self._holder:
                self._renewed = -TERM
                raise LeaseLostError
            await asyncio.sleep(0.02)
        self._seen, self._seen_since = Reported(sequence, status), time.monotonic()
