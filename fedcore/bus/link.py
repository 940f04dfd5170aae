"""One connection to the broker, and the few JetStream operations that fedcore needs, each retried until it is answered.

Everything here is safe to repeat, so a lost answer or a restarted broker costs only time.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import nats
import structlog
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import NoRespondersError, OutboundBufferLimitError
from nats.js.errors import APIError, NoStreamResponseError, ServiceUnavailableError
from tenacity import RetryCallState, retry, retry_if_exception, wait_random_exponential

from fedcore.bus import subjects
from fedcore.bus.values import Value
from fedcore.errors import FedcoreError

OLDEST_SERVER = (2, 9)
TIMEOUT = 10.0
WRONG_SEQUENCE, STORE_FAILED, NO_RESOURCES = 10071, 10077, 10023  # JetStream's error codes

log = structlog.get_logger()


class Login(Value):
    url: str
    user: str
    password: str


class Stored(NamedTuple):
    sequence: int
    content: bytes


class StoreFullError(FedcoreError):
    pass


def _may_pass(error: BaseException) -> bool:
    silent = (TimeoutError, NoRespondersError, NoStreamResponseError, OutboundBufferLimitError)
    return isinstance(error, (*silent, ServiceUnavailableError, ConnectionError))


def _note_retry(attempt: RetryCallState) -> None:
    log.warning("the broker did not answer", tries=attempt.attempt_number, error=repr(attempt.outcome.exception()))  # type: ignore[union-attr]


patiently = retry(retry=retry_if_exception(_may_pass), wait=wait_random_exponential(0.05, 3), before_sleep=_note_retry)


class Link:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.jetstream = client.jetstream(timeout=TIMEOUT)

    @patiently
    async def put(self, subject: str, content: bytes, after: int | None = None) -> int | None:
        """The new sequence; or None if `after` is given and is not the subject's last sequence (0 for none)."""
        headers = None if after is None else {"Nats-Expected-Last-Subject-Sequence": str(after)}
        try:
            return (await self.jetstream.publish(subject, content, headers=headers)).seq
        except APIError as error:
            if error.err_code == WRONG_SEQUENCE:
                return None
            if error.err_code in (STORE_FAILED, NO_RESOURCES):
                raise StoreFullError(f"The broker cannot store more ({error.description}). Free some space.") from None
            raise

    @patiently
    async def last(self, stream: str, subject: str) -> Stored | None:
        answer = await self.client.request(f"$JS.API.DIRECT.GET.{stream}.{subject}", b"", timeout=TIMEOUT)
        headers = answer.headers or {}
        if "Nats-Sequence" in headers:
            return Stored(int(headers["Nats-Sequence"]), answer.data)
        if headers.get("Status") == "404":
            return None
        raise ConnectionError(f"reading {subject} gave {headers}")

    @patiently
    async def purge(self, stream: str, subject: str) -> None:
        await self.jetstream.purge_stream(stream, subject=subject)

    async def announce(self, subject: str, content: bytes) -> None:
        """Not stored, and not worth a retry: another will follow."""
        if self.client.is_connected:
            await self.client.publish(subject, content)

    async def listen(self, subject: str, hear: Callable[[str, bytes], Awaitable[None]]) -> None:
        async def deliver(message: Msg) -> None:
            await hear(message.subject, message.data)

        await self.client.subscribe(subject, cb=deliver)


@asynccontextmanager
async def connect(login: Login, site: str | None = None) -> AsyncIterator[Link]:
    """Waits for the broker, and reconnects for as long as it takes."""

    async def note(error: Exception) -> None:
        log.warning("trouble with the broker", error=repr(error))

    client = await nats.connect(
        login.url,
        user=login.user,
        password=login.password,
        inbox_prefix=subjects.inbox(site) if site else "_INBOX",
        max_reconnect_attempts=-1,
        reconnect_time_wait=0.25,
        ping_interval=10,
        max_outstanding_pings=6,
        error_cb=note,
    )
    try:
        version = client.connected_server_version
        check_version(f"{version.major}.{version.minor}.{version.patch}")
        yield Link(client)
    finally:
        with suppress(Exception):  # the broker may have gone first
            await asyncio.wait_for(client.close(), 2)


def check_version(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_SERVER:
        raise FedcoreError(f"nats-server {version} is too old. fedcore needs 2.9 or later.")
