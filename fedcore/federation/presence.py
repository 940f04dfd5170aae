"""Which sites are about, and how far each has come. Only a hint: replies and the journal decide everything."""

import asyncio
import time
from contextlib import suppress

from fedcore.bus.hub import Hub
from fedcore.bus.messages import SiteStatus


class Presence:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._latest: dict[str, tuple[SiteStatus, float]] = {}
        self.news = asyncio.Event()  # set, and replaced, whenever a site is heard

    async def listen(self) -> None:
        await self._hub.listen_to_sites(self._hear)

    def sites(self) -> list[str]:
        return sorted(self._latest)

    def progress(self, site: str, run: str, step: str) -> float:
        status = self._latest[site][0] if site in self._latest else None
        return status.progress if status and (status.run, status.step) == (run, step) else 0

    def describe(self, site: str) -> str:
        if site not in self._latest:
            return f"{site} has not been seen"
        silence = time.monotonic() - self._latest[site][1]
        if silence < 10:
            return f"{site} is still working"
        return f"{site} was last seen {f'{silence:.0f} s' if silence < 120 else f'{silence / 60:.0f} min'} ago"

    async def _hear(self, status: SiteStatus) -> None:
        await self._hub.admit(status.site)
        self._latest[status.site] = status, time.monotonic()
        heard, self.news = self.news, asyncio.Event()
        heard.set()


async def until_set(event: asyncio.Event, at_most: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), at_most)
