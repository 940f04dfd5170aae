"""Where `fedcore console` finds its runs: the interface, and a hub's runs."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from fedcore.bus.events import Events
from fedcore.bus.jetstream import JetStream
from fedcore.bus.messages import DesiredState, RunStatus
from fedcore.bus.ownership import Ownership
from fedcore.bus.register import Register
from fedcore.console.gate import Visitor
from fedcore.console.history import RunHistory
from fedcore.console.link import Link
from fedcore.console.server import NotAllowedError, NotFoundError
from fedcore.core.errors import InputError
from fedcore.core.text import data_url
from fedcore.core.values import Json
from fedcore.hub.client import HubClient, RunView, client_for
from fedcore.hub.config import Access
from fedcore.local.results import results_of
from fedcore.protocol.disclosures import COMPARES, QUERY_ABOUT
from fedcore.report.section import PictureSource
from fedcore.runs.events import events_of
from fedcore.runs.folder import pictures_of
from fedcore.runs.summary import summarise

NO_SUCH_RUN = "There is no such run, or it is not shared with you."
MAX_AGE = 60.0  # seconds for which results are cached, as sites may release names and verdicts at any time.
MAX_HISTORIES = 32  # that are kept in memory


class RunCard(NamedTuple):
    """What the pages show of a run's state, and what the visitor may do with it."""

    key: str  # in its pages' addresses
    name: str
    state: str
    spec: Json
    status: RunStatus = RunStatus()
    message: str | None = None
    submitter: str | None = None
    may_steer: bool = False
    has_report: bool = False

    @property
    def actions(self) -> list[DesiredState]:
        """The desired states that the visitor may ask for."""
        if not self.may_steer or self.state in ("Succeeded", "Cancelled", "Cancelling"):
            return []
        return ["run" if self.state in ("Suspended", "Suspending", "Failed") else "suspend", "cancel"]


class Outcome(NamedTuple):
    """What a finished run's report and concepts are rendered from."""

    summary: Json
    pictures: PictureSource


class Runs(Protocol):
    """A source of runs. Each method gives only what the visitor may read, and raises NotFoundError for the rest."""

    async def cards(self, visitor: Visitor) -> list[RunCard]: ...

    async def card(self, visitor: Visitor, key: str) -> RunCard: ...

    async def history(self, card: RunCard) -> RunHistory: ...

    async def outcome(self, card: RunCard) -> Outcome:
        """The summary and pictures of a run that has a report."""

    async def steer(self, card: RunCard, desired: DesiredState) -> None: ...


@dataclass
class PicturesInMemory:
    contents: dict[str, bytes]  # by their paths in a run folder
    embed: bool = True
    style_link: None = None
    page_class: str = ""

    def with_urls(self, pictures: list[Json]) -> list[Json]:
        present = (one for one in pictures if one["file"] in self.contents)
        return [one | {"url": data_url("image/jpeg", self.contents[one["file"]])} for one in present]


@dataclass
class Followed:
    """A run's stream of events, and the history of those that have been read."""

    events: Events
    history: RunHistory = field(default_factory=RunHistory)
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)


class HubRuns:
    """The runs that a login may read. Under the hub's own login, a named visitor sees those of that submitter."""

    def __init__(self, access: Access) -> None:
        self._access, self.link = access, Link(access.login)
        self._js: JetStream | None = None
        self._names: dict[str, str] = {}  # by the runs' ids
        self._followed: dict[str, Followed] = {}
        self._fetching: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._outcome: tuple[str, float, Outcome] | None = None  # the latest run's, and when it was fetched

    async def cards(self, visitor: Visitor) -> list[RunCard]:
        async with self._client() as client:
            views = await client.list_runs()
            self._names = {view.requested.request.id: view.requested.request.name for view in views}
            cards = await asyncio.gather(*(self._card(client, visitor, view) for view in views))
        return list(filter(None, cards))

    async def card(self, visitor: Visitor, key: str) -> RunCard:
        if key not in self._names:
            await self.cards(visitor)
        async with self._client() as client:
            if not (card := await self._card(client, visitor, await self._view(client, key))):
                raise NotFoundError(NO_SUCH_RUN)
        return card

    async def history(self, card: RunCard) -> RunHistory:
        async with self._client() as client:
            followed = self._followed.pop(card.key, None) or Followed(client.events(card.key))
            self._followed = dict([*self._followed.items(), (card.key, followed)][-MAX_HISTORIES:])
            async with followed.reading:
                async for event in followed.events.unread():
                    followed.history.add(event)
        if card.has_report and not followed.events.has_begun and not followed.history.found.findings:
            followed.history = RunHistory(events_of((await self.outcome(card)).summary))  # fedcore 0.1.0 sent no events
        return followed.history

    async def outcome(self, card: RunCard) -> Outcome:
        async with self._fetching[card.key]:
            if not (self._outcome and self._outcome[0] == card.key and time.monotonic() - self._outcome[1] < MAX_AGE):
                async with self._client(has_timeout=False) as client:
                    results = await results_of(client, await self._view(client, card.key))
                summary = await asyncio.to_thread(summarise, results)
                outcome = Outcome(summary | {"digests": {}}, PicturesInMemory(pictures_of(results)))
                self._outcome = card.key, time.monotonic(), outcome
            return self._outcome[2]

    async def steer(self, card: RunCard, desired: DesiredState) -> None:
        if not card.may_steer:
            raise NotAllowedError(f'The run "{card.name}" is shared with you only to read.')
        async with self._client() as client:
            await client.set_desired_state((await self._view(client, card.key)).requested.request.name, desired)

    @asynccontextmanager
    async def _client(self, has_timeout: bool = True) -> AsyncIterator[HubClient]:
        async with self.link.up() if has_timeout else self.link.up(None) as js:
            if js is not self._js:  # the broker may have come back with an older store
                self._js, self._followed = js, {}
            yield client_for(js, self._access)

    async def _view(self, client: HubClient, key: str) -> RunView:
        view = await client.look_for(self._names[key]) if key in self._names else None
        if view is None or view.requested.request.id != key:
            raise NotFoundError(NO_SUCH_RUN)
        return view

    async def _card(self, client: HubClient, visitor: Visitor, view: RunView) -> RunCard | None:
        request, may_steer = view.requested.request, True
        if self._access.submitter or not visitor.is_administrator:
            key, ownership = await self._key_of(client, visitor), await self._ownership(client, request.id)
            if not (key and ownership.lets_read(key)):
                return None
            may_steer = ownership.lets_steer(key)
        spec, is_question = _spec_in(request.experiment)
        return RunCard(
            key=request.id,
            name=request.name,
            state=view.state,
            spec=spec,
            status=view.status,
            message=view.message,
            submitter=request.signature.name if request.signature else None,
            may_steer=may_steer,
            has_report=view.state == "Succeeded" and not (is_question or "drift" in spec),
        )

    async def _key_of(self, client: HubClient, visitor: Visitor) -> str | None:
        if self._access.submitter:
            return self._access.submitter.key
        entry = await Register(client.hub.js).entry(visitor.name[:200], "submitter") if visitor.name else None
        return entry.member.key if entry else None

    async def _ownership(self, client: HubClient, run: str) -> Ownership:
        try:
            return await client.owners.of(run)
        except InputError:  # it has just been unshared
            return Ownership()


def _spec_in(experiment: str) -> tuple[Json, bool]:
    """An Experiment's spec, and whether it only puts a question to the sites. A submitter may have sent any text."""
    try:
        written = json.loads(experiment)
        return dict(written["spec"]), bool({QUERY_ABOUT, COMPARES} & set(written["metadata"].get("annotations", ())))
    except (ValueError, TypeError, KeyError, AttributeError):
        return {}, True
