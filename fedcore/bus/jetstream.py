"""The few JetStream operations that fedcore needs, each retried until the broker responds.

All are idempotent, so a lost response, a restarted broker or a full store costs only time.
"""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple, Self

import structlog
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_random_exponential

from fedcore.bus.connection import Connection, Login
from fedcore.bus.subjects import direct_get
from fedcore.core.aio import alongside
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Json

BULKY = 64 * 1024  # bytes, above which a request uses the connection's timeout for large transfers
COMMAND_TIMEOUT = 20.0  # seconds, for a command that a user is waiting on
# JetStream's error codes
WRONG_SEQUENCE, NO_MESSAGE, NO_STREAM, STREAM_EXISTS, STORE_FAILED = 10071, 10037, 10059, 10058, 10077
NO_CONSUMER, DAMAGED_CONSUMER = 10014, 10104
OUT_OF_SPACE = {10002, 10023, 10047}
REFUSED = {10110}  # a purge that the stream denies, which the server reports as its own fault
TRANSIENT = {10005, NO_STREAM, 10164}  # too few peers; not created yet; a concurrent write is under way

log = structlog.get_logger()


class Stored(NamedTuple):
    sequence: int
    subject: str
    content: bytes


class StoreFullError(FedcoreError):
    """The broker's store has no room for a write."""


class JetStream:
    def __init__(
        self, connection: Connection, retry_forever: bool = True, guard: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self.connection, self._retry_forever, self._guard = connection, retry_forever, guard
        self.trouble: str | None = None  # set while a write is waiting for space

    def guarded(self, guard: Callable[[], Awaitable[None]]) -> "JetStream":
        """Returns a client on the same connection, in which every attempt at a write first waits for `guard`."""
        return JetStream(self.connection, self._retry_forever, guard)

    def with_retry_forever(self, retry_forever: bool) -> Self:
        """Returns a client on the same connection, which either retries for ever or gives up and raises."""
        return type(self)(self.connection, retry_forever)

    async def put(
        self, subject: str, content: bytes, after: int | None = None, headers: dict[str, str] | None = None
    ) -> int | None:
        """Stores a message and returns its sequence. With `after`, the write is a compare-and-set.

        It returns None if `after` is not the subject's last sequence (0 for none). A write whose first response was
        lost also returns None, so read the subject to learn what is stored.
        """
        headers = (headers or {}) | ({} if after is None else {"Nats-Expected-Last-Subject-Sequence": str(after)})
        answer = await self._call(subject, content, headers or None, writes=True, absent=WRONG_SEQUENCE)
        return answer["seq"] if answer else None

    async def last(self, stream: str, subject: str) -> Stored | None:
        return await self._get(stream, {"last_by_subj": subject})

    async def first(self, stream: str, subject: str, after: int = 0) -> Stored | None:
        return await self._get(stream, {"next_by_subj": subject, "seq": after + 1})

    async def each(self, stream: str, subject: str, after: int = 0) -> AsyncIterator[Stored]:
        """Yields every message that matches, oldest first."""
        while stored := await self.first(stream, subject, after):
            after = stored.sequence
            yield stored

    async def peek(self, stream: str, subject: str, is_bulky: bool = False) -> bytes | None:
        """Reads by direct get, which is faster than `last` and open to sites. In a cluster it may be stale."""
        async for attempt in self._attempts():
            with attempt:
                await self._until_up()
                answer = await self.connection.request(direct_get(stream, subject), b"", None, is_bulky)
                headers = answer.headers or {}
                if "Nats-Sequence" not in headers and headers.get("Status") != "404":
                    raise ConnectionError(f"reading {subject} gave {headers}")
        return answer.data if "Nats-Sequence" in headers else None

    async def purge(self, stream: str, subject: str, through: int | None = None) -> None:
        await self.api(f"STREAM.PURGE.{stream}", {"filter": subject, **({"seq": through + 1} if through else {})})

    async def subjects(self, stream: str) -> list[str]:
        info = await self._call(f"$JS.API.STREAM.INFO.{stream}", b'{"subjects_filter": ">"}')
        return list(info["state"].get("subjects", ())) if info else []

    async def streams(self) -> dict[str, Json]:
        """Returns each stream's state, by its name."""
        found: dict[str, Json] = {}
        while page := (await self.api("STREAM.LIST", {"offset": len(found)}))["streams"]:
            known = len(found)
            found |= {stream["config"]["name"]: stream["state"] for stream in page}
            if len(found) == known:
                break
        return found

    async def api(self, call: str, body: Json | None, absent: int | None = None) -> Json:
        content = b"" if body is None else json.dumps(body).encode()
        return await self._call(f"$JS.API.{call}", content, writes=True, absent=absent) or {}

    async def _get(self, stream: str, which: Json) -> Stored | None:
        """Reads from the stream's leader."""
        answer = await self._call(f"$JS.API.STREAM.MSG.GET.{stream}", json.dumps(which).encode(), absent=NO_MESSAGE)
        if answer is None:
            return None
        message = answer["message"]
        return Stored(message["seq"], message["subject"], base64.b64decode(message.get("data", "")))

    async def _call(
        self,
        subject: str,
        content: bytes,
        headers: dict[str, str] | None = None,
        writes: bool = False,
        absent: int | None = None,  # the error code that means None
    ) -> Json | None:
        had_trouble = False
        try:
            async for attempt in self._attempts():
                with attempt:
                    await self._until_up()
                    if writes and self._guard:
                        await self._guard()
                    message = await self.connection.request(subject, content, headers, len(content) > BULKY)
                    answer = json.loads(message.data)
                    if "error" in answer and answer["error"].get("err_code", 0) != absent:
                        fault = _fault(answer["error"])
                        if isinstance(fault, StoreFullError):
                            had_trouble, self.trouble = True, str(fault)
                        raise fault
        finally:
            if had_trouble:
                self.trouble = None
        return None if "error" in answer else answer

    async def _until_up(self) -> None:
        try:
            async with asyncio.timeout(None if self._retry_forever else COMMAND_TIMEOUT):
                await self.connection.until_up()
        except TimeoutError:
            raise ConnectionError("not connected") from None

    def _attempts(self) -> AsyncRetrying:
        def before_retry(state: RetryCallState) -> None:
            error = state.outcome.exception() if state.outcome else None
            if not self._retry_forever and (state.seconds_since_start or 0) > COMMAND_TIMEOUT:
                raise FedcoreError(f"The hub does not answer ({error}). Check its broker and its coordinator.")
            if state.attempt_number.bit_count() == 1:  # at powers of two
                log.warning("asking the broker again", tries=state.attempt_number, error=str(error))

        transient = (ConnectionError, StoreFullError) if self._retry_forever else ConnectionError
        return AsyncRetrying(
            retry=retry_if_exception_type(transient), wait=wait_random_exponential(0.05, 1), before_sleep=before_retry
        )


def _fault(error: Json) -> Exception:
    code, description = error.get("err_code"), error.get("description", "")
    if code in OUT_OF_SPACE or (code == STORE_FAILED and ("exceeded" in description or "no space" in description)):
        return StoreFullError(
            f"The hub's store is full ({description}). Enlarge it, or cancel or delete a run. Paused runs then go on."
        )
    if code == DAMAGED_CONSUMER and "corrupt" in description:
        return FedcoreError(
            "The broker's files for that queue are damaged. Stop it, delete streams/TASKS/obs in its store, "
            "and start it again."
        )
    if code in TRANSIENT or (error.get("code", 0) >= 500 and code not in REFUSED):
        return ConnectionError(description)
    return FedcoreError(f"The broker refused a request: {description} (error {code}).")


@asynccontextmanager
async def connect(login: Login, site: str | None = None, retry_forever: bool = True) -> AsyncIterator[JetStream]:
    """Connects to the broker. By default it waits for the broker for as long as it takes, at the start and later."""
    connection = Connection(login, site, is_remote=site is not None or not retry_forever)
    await connection.open(retry_forever)
    try:
        async with alongside(connection.keep_open()):
            yield JetStream(connection, retry_forever)
    finally:
        await connection.close()
