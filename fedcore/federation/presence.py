"""Which sites are online and how far each has come, from their heartbeats. It is only a hint: the journal decides."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

import structlog

from fedcore.bus.hub_side import HubSide
from fedcore.bus.messages import Awaited, Cause, SiteStatus
from fedcore.bus.streams import Streams
from fedcore.core.aio import until_set
from fedcore.core.errors import FedcoreError, duration

AWAY_AFTER = 5.0  # seconds without a heartbeat
ROLL_CALL = 1.5  # seconds of listening after which every site that is online has been heard

log = structlog.get_logger()


@dataclass
class LastSeen:
    status: SiteStatus
    heard: float
    idle_since: float
    replied: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=8))  # run and step


class Presence:
    def __init__(self, hub: HubSide, streams: Streams) -> None:
        self._hub, self._streams, self._began = hub, streams, time.monotonic()
        self._seen: dict[str, LastSeen] = {}
        self._admitted: set[str] = set()
        self._refused: dict[str, str] = {}
        self._arrival = asyncio.Event()
        self.changed = asyncio.Event()  # set, and replaced, whenever a site replies or is admitted

    async def serve(self) -> None:
        """Listens to heartbeats, and makes each site's task queue unless the broker still has it."""
        self._admitted.clear()
        self._began = time.monotonic()
        await self._hub.listen_to_sites(self._on_heartbeat)
        while True:
            self._arrival.clear()
            for site in sorted(self._seen.keys() - self._admitted):
                try:
                    await self._streams.admit(site)
                except FedcoreError as error:
                    self._refused[site] = f"The hub cannot make its queue. {error}"
                else:
                    self._admitted.add(site)
                    self._refused.pop(site, None)
                    self._notify()
            await until_set(self._arrival, AWAY_AFTER)

    @property
    def has_heard_all(self) -> bool:
        """Whether every site that is online has had time to be heard, and has been admitted or refused."""
        return time.monotonic() - self._began > ROLL_CALL and not self._seen.keys() - self._admitted - {*self._refused}

    def sites(self) -> list[str]:
        return sorted(self._seen)

    def offering(self, dataset: str) -> list[str]:
        online = (site for site in self._admitted if not self.is_away(site))
        return sorted(site for site in online if self.offers(site, dataset))

    def is_away(self, site: str) -> bool:
        heard, slack = (seen.heard, seen.status.slack) if (seen := self._seen.get(site)) else (self._began, 1)
        return time.monotonic() - heard > AWAY_AFTER * slack

    def idle_for(self, site: str) -> float:
        """The seconds for which a site's heartbeats have shown no task."""
        seen = self._seen.get(site)
        return seen.heard - seen.idle_since if seen and not self.is_away(site) else 0

    def progress(self, site: str, run: str, step: str) -> float:
        if (seen := self._seen.get(site)) is None:
            return 0
        if (seen.status.run, seen.status.step) == (run, step):
            return seen.status.progress
        return (run, step) in seen.replied

    def holds(self, site: str, run: str) -> bool:
        """Whether the run waits at the site for its owner's approval."""
        return site in self._seen and run in self._seen[site].status.holding

    def version(self, site: str) -> str:
        return (site in self._seen and self._seen[site].status.version) or "unknown"

    def trouble(self, site: str, run: str = "") -> str | None:
        """What keeps a site from answering, if anything does."""
        if self.is_away(site):
            if seen := self._seen.get(site):
                return f"It was last seen {duration(time.monotonic() - seen.heard)} ago."
            return "It has not been seen."
        if self.holds(site, run):
            return "Its owner has not approved the run yet."
        return self._refused.get(site) or (self._seen[site].status.trouble if site in self._seen else None)

    def offers(self, site: str, dataset: str) -> bool:
        return dataset in self._seen[site].status.datasets

    def describe(self, site: str, run: str, verb: str = "is") -> str:
        """A sentence that gives the site's trouble, or else says what it is doing."""
        if trouble := self.trouble(site, run):
            return trouble
        if site not in self._seen:
            return "It has not been seen."
        status = self._seen[site].status
        if not status.is_busy:
            return f"It {verb} idle."
        doing = f"{status.progress:.0%} through its task" if status.run == run else "busy with another run"
        return f"It {verb} {doing}."

    def awaited(self, site: str, run: str) -> Awaited:
        status = self._seen[site].status if site in self._seen else SiteStatus(site=site)
        causes: dict[Cause, object] = {
            "away": self.is_away(site),
            "approval": self.holds(site, run),
            "trouble": self.trouble(site, run),
            "working": status.is_busy and status.run == run,
            "other run": status.is_busy,
        }
        cause = next((cause for cause, applies in causes.items() if applies), "idle")
        progress = round(status.progress, 2) if cause == "working" else 0
        return Awaited(site=site, cause=cause, reason=self.describe(site, run), progress=progress)

    async def _on_heartbeat(self, status: SiteStatus) -> None:
        now, was_away = time.monotonic(), self.is_away(status.site)
        if (seen := self._seen.get(status.site)) is None:
            seen = self._seen[status.site] = LastSeen(status, now, now)
            self._arrival.set()
        if status.is_busy or was_away:
            seen.idle_since = now
        if status.trouble and status.trouble != seen.status.trouble:
            log.warning("a site has trouble", site=status.site, reason=status.trouble)
        seen.status, seen.heard = status, now
        if status.progress == 1 and (status.run, status.step) not in seen.replied:
            seen.replied.append((status.run, status.step))
            self._notify()

    def _notify(self) -> None:
        awaited, self.changed = self.changed, asyncio.Event()
        awaited.set()
