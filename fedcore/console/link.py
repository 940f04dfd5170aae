"""A console's connection to a broker. It is opened when a page needs it, and a page never waits long for it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fedcore.bus.connection import Connection, Login
from fedcore.bus.jetstream import JetStream
from fedcore.core.errors import FedcoreError

TIMEOUT = 6.0  # seconds


class HubAwayError(FedcoreError):
    """The broker cannot be reached, or does not answer in time."""


class Link:
    def __init__(self, login: Login, site: str | None = None) -> None:
        self.login, self._site, self._opening = login, site, asyncio.Lock()
        self._js: JetStream | None = None

    @asynccontextmanager
    async def up(self, seconds: float | None = TIMEOUT) -> AsyncIterator[JetStream]:
        """Yields the open connection, and raises HubAwayError if the block takes longer than `seconds`.

        It yields the same object for as long as one connection lasts. A login that is refused raises InputError.
        """
        try:
            async with asyncio.timeout(seconds):
                yield await self._opened()
        except TimeoutError:
            raise HubAwayError("Its broker does not answer.") from None

    async def close(self) -> None:
        if js := self._js:
            self._js = None
            await js.connection.close()

    async def _opened(self) -> JetStream:
        async with self._opening:
            if not (self._js and self._js.connection.client.is_connected):
                await self.close()
                connection = Connection(self.login, self._site, is_remote=True)
                try:
                    await connection.open(retry_forever=False)
                except FedcoreError as error:
                    raise (HubAwayError(str(error)) if type(error) is FedcoreError else error) from None
                self._js = JetStream(connection, retry_forever=False)
            return self._js
