"""Which coordinator conducts a run. The lease is the run's status, which its holder rewrites by compare-and-set.

No clocks are compared: a rival takes over once it has itself watched the status stand still for `TERM`. The lease only
saves work. What keeps a woken coordinator from doing harm is the journal's compare-and-set.
"""

import asyncio
import time

from fedcore.bus.messages import Holder, RunStatus
from fedcore.bus.runs import Reported, Runs

TERM = 5.0
RENEW_EVERY = 1.0


class LeaseLostError(Exception):
    pass


class Lease:
    def __init__(self, runs: Runs, run: str, holder: Holder) -> None:
        self._runs, self._run, self._holder = runs, run, holder
        self._seen: Reported | None = None
        self._seen_since = self._renewed = -TERM
        self._renewal = asyncio.Event()  # set, and replaced, at each one
        self._may_succeed_itself = True

    @property
    def status(self) -> RunStatus:
        return self._seen.status if self._seen else RunStatus()

    async def look(self) -> RunStatus:
        latest = await self._runs.status(self._run)
        if self._seen is None or latest.sequence != self._seen.sequence:
            # Once it moves under another token, a holder of the same name is a live twin and not a dead forerunner.
            self._may_succeed_itself &= self._seen is None
            self._seen, self._seen_since = latest, time.monotonic()
        return latest.status

    def is_free(self, for_at_least: float = 0) -> bool:
        """As of the last look. `for_at_least` lets a less busy coordinator go first."""
        holder, still = self.status.holder, time.monotonic() - self._seen_since
        if holder == self._holder or (holder and holder.name == self._holder.name and self._may_succeed_itself):
            return True
        return still >= for_at_least + (TERM if holder else 0)

    async def hold(self, status: RunStatus) -> None:
        """Takes or renews it, if it is due or there is news."""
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
        """Holds back a coordinator that may have been replaced, until it has found out."""
        while time.monotonic() - self._renewed > TERM - RENEW_EVERY:
            await self._renewal.wait()

    async def _write(self, status: RunStatus) -> None:
        status = status.model_copy(update={"written": time.time()})
        self._may_succeed_itself = False
        while not (sequence := await self._runs.report(self._run, status, self._seen.sequence if self._seen else 0)):
            standing = await self.look()
            if standing == status:  # the write landed, and its answer was lost
                return
            if standing.holder != self._holder:
                self._renewed = -TERM
                raise LeaseLostError
            await asyncio.sleep(0.02)
        self._seen, self._seen_since = Reported(sequence, status), time.monotonic()
