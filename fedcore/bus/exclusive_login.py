"""Limits a site's login to one process. Two would split its tasks between them, perhaps with different data.

The processes under one login share an account at the broker, so they hear each other with no coordinator's help. Each
keeps announcing itself, and the older one tells the other to stop. Only a live process can do that, so one that has
been killed never locks its successor out.
"""

import asyncio
import time
import uuid
from typing import NoReturn

import structlog
from nats.aio.msg import Msg

from fedcore.bus import subjects
from fedcore.bus.codec import MalformedError, pack, unpack
from fedcore.bus.connection import Connection
from fedcore.core.aio import until_set
from fedcore.core.errors import InputError
from fedcore.core.values import Value

ANNOUNCE_EVERY = 2.0  # seconds
FIRST_WAIT = 0.25  # seconds in which a new process listens for a refusal before it takes any task
ESTABLISHED_AFTER = 3.0  # seconds, after which a process outranks a new one whatever their clocks say

log = structlog.get_logger()


class Announcement(Value):
    """A process's message to the other processes under its login."""

    process: str
    is_new: bool
    started: float  # seconds since the epoch
    refuses: str | None = None  # the process that is to stop

    @property
    def rank(self) -> tuple[bool, float, str]:
        """The key by which processes are sorted. The lowest keeps the login."""
        return self.is_new, self.started, self.process


class ExclusiveLogin:
    def __init__(self, connection: Connection, site: str) -> None:
        self._connection, self._site, self._subject = connection, site, f"{subjects.inbox(site)}.processes"
        self._process, self._started, self._began = uuid.uuid4().hex, time.time(), time.monotonic()
        self._refused, self._has_stopped = asyncio.Event(), False
        self.refused_another_at: float | None = None  # seconds since the epoch

    async def claim(self) -> None:
        """Raises if another process has the login."""
        await self._connection.listen(self._subject, self._on_announcement)
        await self._announce(FIRST_WAIT)

    async def keep(self, slack: float = 1) -> NoReturn:
        """Keeps announcing this process. Raises once an older one is heard, as when a network partition heals."""
        try:
            while True:
                await self._announce(ANNOUNCE_EVERY * slack)
        finally:
            self._has_stopped = True

    async def _announce(self, wait: float) -> None:
        await self._connection.send(self._subject, pack(self._announcement()))
        await until_set(self._refused, wait)
        if self._refused.is_set():
            raise InputError(
                f'Another process is already connected to the hub as the site "{self._site}", so this one stops. '
                "Stop that one first, or ask the hub's administrator for a login of this machine's own."
            )

    def _announcement(self, refuses: str | None = None) -> Announcement:
        is_new = time.monotonic() - self._began < ESTABLISHED_AFTER
        return Announcement(process=self._process, is_new=is_new, started=self._started, refuses=refuses)

    async def _on_announcement(self, message: Msg) -> None:
        try:
            other = unpack(Announcement, message.data)
        except MalformedError:
            return
        if other.refuses == self._process:
            self._has_stopped = True
            self._refused.set()
        elif other.process != self._process and not self._has_stopped and self._announcement().rank < other.rank:
            log.warning("refused a second process under this site's login", site=self._site)
            self.refused_another_at = time.time()
            await self._connection.send(self._subject, pack(self._announcement(refuses=other.process)))
