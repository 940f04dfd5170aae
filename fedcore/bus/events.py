"""A run's events: typed records of what has happened, which consoles and the launcher follow.

The coordinator publishes each one once, after the journal has committed what it describes. No decision depends on an
event. A run's events stay until the run is deleted.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field

from fedcore.bus import subjects
from fedcore.bus.codec import MalformedError, pack, unpack
from fedcore.bus.jetstream import JetStream
from fedcore.core.values import Value

Scalars = dict[str, float]  # by their tags in TensorBoard, such as val/accuracy


class RoundClosed(Value):
    kind: Literal["round"] = "round"
    round: int
    task: str  # what the model predicts, which decides how its figures are named
    scalars: Scalars
    by_site: dict[str, Scalars]  # of the sites whose own figures may be shown
    counted: list[str]
    missing: dict[str, str]  # the reason, by site
    rejected: dict[str, str]


class Finding(Value):
    kind: str
    text: str
    to_check: bool


class Found(Value):
    """All of a run's findings so far. It supersedes the one before it."""

    kind: Literal["findings"] = "findings"
    findings: list[Finding]
    test: dict[str, str]  # the leading test figures with their intervals, by their titles


class SiteDrift(Value):
    drifted: bool
    p: float
    examples: int
    shift: float
    unfamiliar: int


class DriftChecked(Value):
    kind: Literal["drift"] = "drift"
    number: int
    time: float  # seconds since the epoch
    sites: dict[str, SiteDrift]
    unchecked: dict[str, str]  # the reason, by site

    @property
    def when(self) -> str:
        return f"{datetime.fromtimestamp(self.time, UTC):%Y-%m-%d %H:%M} UTC"

    @property
    def drifted(self) -> list[str]:
        return [site for site, found in self.sites.items() if found.drifted]


Event = RoundClosed | Found | DriftChecked


class Published(Value):
    format: Literal[1] = 1
    event: Annotated[Event, Field(discriminator="kind")]


class Events:
    """One run's events. It remembers how far it has read."""

    def __init__(self, js: JetStream, run: str) -> None:
        self._js, self._run, self._read_through = js, run, 0

    @property
    def has_begun(self) -> bool:
        return self._read_through > 0

    async def publish(self, key: str, event: Event) -> bool:
        """Returns False if the run already has an event with this key, as it does on a replay."""
        return bool(await self._js.put(subjects.event(self._run, key), pack(Published(event=event)), after=0))

    async def unread(self) -> AsyncIterator[Event]:
        """Yields the events since the last call, oldest first. It skips any that this version cannot read."""
        async for stored in self._js.each(subjects.EVENTS, subjects.event(self._run, ">"), self._read_through):
            self._read_through = stored.sequence
            with suppress(MalformedError):
                yield unpack(Published, stored.content).event

    async def drop(self) -> None:
        await self._js.purge(subjects.EVENTS, subjects.event(self._run, ">"))
