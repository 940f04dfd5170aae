"""A connection to the broker that reconnects whenever it breaks, and explains why it cannot connect.

nats-py can reconnect by itself, but it then sends whatever it had buffered, however old, and it leaves requests to time
out. Here a request fails as soon as its connection does, and no stale message is ever sent.
"""

import asyncio
import logging
import random
import re
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from itertools import cycle
from typing import Any
from urllib.parse import urlsplit

import structlog
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.errors import MaxPayloadError, NoServersError, SecureConnWantedError
from pydantic import field_validator

from fedcore.bus import subjects
from fedcore.core import prometheus
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.values import Value

MIN_SERVER_VERSION = (2, 9)
PAUSE = 0.25  # seconds between checks of the connection
# Seconds between pings. A coordinator must fail over quickly. A site's or a user's ping may queue behind a chunk.
LOCAL_PING, REMOTE_PING = 1.0, 8.0
MISSED_PINGS, WEB_CONNECT_TIMEOUT = 3, 10
# The broker rejects the logins that are under way when it reloads its accounts, as it does when a run starts.
LOGIN_TRIES, LOGIN_PAUSE = 4, 0.15
FORBIDDEN = re.compile(r'permissions violation for publish to "(?P<subject>.+)"', re.IGNORECASE)

Listener = Callable[[Msg], Awaitable[None]]

log = structlog.get_logger()
# The way in which nats-py starts TLS makes asyncio warn, needlessly, whenever such a connection is closed.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received() has no effect" not in str(record.msg))


class ForbiddenError(FedcoreError):
    """The broker's allow list does not let this login publish to a subject."""


class BlockedError(OSError):
    """A proxy or the network blocks the way to the hub. The message says what does, and how to fix it."""


class CredentialsError(InputError):
    """The broker refused the user name or password."""


class Login(Value):
    """A broker's address and the credentials for it."""

    url: str  # of one server, or of a cluster's servers separated by commas
    user: str
    password: str
    authority: str | None = None  # a CA certificate in PEM. If set, TLS with a certificate that it signed is required.
    proxy: str | None = None  # for a wss:// URL. By default it comes from the environment.

    @field_validator("authority")
    @classmethod
    def _is_a_certificate(cls, authority: str | None) -> str | None:
        try:
            return authority if authority and _tls_context(authority) else None
        except (ssl.SSLError, TypeError):
            raise ValueError("it is no certificate in PEM form") from None


class AdaptiveTimeout:
    """A request timeout and a concurrency limit, both adapted to the latency of recent requests."""

    MIN_TIMEOUT, MAX_TIMEOUT, MAX_AT_ONCE = 3.0, 120.0, 8

    def __init__(self) -> None:
        self.timeout, self.at_once = self.MIN_TIMEOUT, 1

    def answered(self, seconds: float) -> None:
        self.timeout = min(max(self.MIN_TIMEOUT, 4 * seconds, 0.8 * self.timeout), self.MAX_TIMEOUT)
        self.at_once = min(self.at_once + 1, self.MAX_AT_ONCE) if seconds < 1 else max(1, self.at_once // 2)

    def timed_out(self, after: float) -> None:
        self.timeout, self.at_once = min(2 * after, self.MAX_TIMEOUT), 1


class BrokerClient(Client):
    """nats-py's client with a safe close. The original leaves its tasks running if its last write fails or stalls."""

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        if self._transport and self._pending and not self.is_closed:
            unsent, self._pending, self._pending_data_size = self._pending, [], 0
            with suppress(OSError):  # a timeout too
                self._transport.writelines(unsent)
                await asyncio.wait_for(self._transport.drain(), PAUSE)
        self._pending, self._pending_data_size = [], 0
        await super()._close(status, do_cbs)


class Connection:
    """One login's connection to the broker. Its subscriptions outlast reconnections."""

    def __init__(self, login: Login, site: str | None, is_remote: bool) -> None:
        """`site` names the inbox of a site's login. A connection that `is_remote` tolerates slower pings."""
        self._login, self._site, self._is_remote = login, site, is_remote
        self._listeners: dict[str, tuple[Listener, str]] = {}  # each with its queue group
        self._refusals: dict[asyncio.Future[None], str] = {}  # each pending request's subject, in lower case
        self._up = asyncio.Event()
        self._lost: asyncio.Future[None] = asyncio.Future()
        self.client = Client()
        self.small, self.bulky = AdaptiveTimeout(), AdaptiveTimeout()

    async def open(self, retry_forever: bool) -> None:
        urls = self._login.url.split(",")
        random.shuffle(urls)
        for tries, url in enumerate(cycle(urls), start=1):
            try:
                return await self._connect(url)
            except (OSError, NatsError) as error:
                found = _diagnose(error, url)
                if not retry_forever and _may_be_a_reload(error, found) and tries < max(LOGIN_TRIES, len(urls)):
                    await asyncio.sleep(LOGIN_PAUSE)
                    continue
                if not retry_forever and (tries >= len(urls) or isinstance(found, InputError)):
                    raise found from None
                if tries.bit_count() == 1:  # at powers of two
                    log.warning("cannot reach the broker", tries=tries, error=str(found))
            await asyncio.sleep(min(PAUSE * tries / 4, 1))

    async def keep_open(self) -> None:
        while True:
            await asyncio.sleep(PAUSE)
            if not self.client.is_connected:
                log.warning("lost the broker", error=repr(self.client.last_error))
                prometheus.BROKER_LOSSES.inc()
                await self.close()
                await self.open(retry_forever=True)

    async def close(self) -> None:
        self._up.clear()
        if not self._lost.done():
            self._lost.set_result(None)
        await _disconnect(self.client)

    def unready_reason(self) -> str | None:
        return None if self._up.is_set() else "It cannot reach the broker. Its log says why."

    async def ping(self) -> None:
        """Raises ConnectionError unless the broker answers."""
        try:
            await self.client.flush()
        except NatsError:
            raise ConnectionError("It does not answer.") from None

    async def until_up(self) -> None:
        await self._up.wait()

    async def until_lost(self) -> None:
        """Returns when the current connection breaks, even if another has been made by then."""
        await asyncio.shield(self._lost)

    async def request(self, subject: str, content: bytes, headers: dict[str, str] | None, is_bulky: bool) -> Msg:
        """Sends one request. Raises ConnectionError if it times out or the connection breaks, and does not retry."""
        limits, began = self.bulky if is_bulky else self.small, time.monotonic()
        timeout = limits.timeout
        self._refusals[refused := asyncio.Future[None]()] = subject.lower()  # as nats-py reports it
        call = asyncio.create_task(self.client.request(subject, content, timeout=limits.MAX_TIMEOUT, headers=headers))
        outcomes: list[asyncio.Future[Any]] = [call, refused, lost := self._lost]
        try:
            await asyncio.wait(outcomes, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if call.done() and not call.cancelled():
                answer = call.result()
                limits.answered(time.monotonic() - began)
                return answer
        except MaxPayloadError:
            raise FedcoreError(
                f"The broker refuses a message of {len(content):,} bytes. Raise its max_payload."
            ) from None
        except NatsError as error:
            raise ConnectionError(repr(error)) from None
        finally:
            call.cancel()
            del self._refusals[refused]
        if refused.done():
            raise ForbiddenError(f"The broker does not let this login use {subject:.200}.")
        if not lost.done():
            limits.timed_out(timeout)
        raise ConnectionError("no answer")

    async def send(self, subject: str, content: bytes, reply: str = "", headers: dict[str, str] | None = None) -> None:
        """Publishes at most once, without storing. It is for messages that are sent repeatedly anyway."""
        with suppress(NatsError, OSError):
            if self.client.is_connected:
                await self.client.publish(subject, content, reply=reply, headers=headers)

    async def listen(self, subject: str, listener: Listener, queue: str = "") -> None:
        """Subscribes, also across reconnections. A later listener on the same subject replaces this one."""
        is_known, self._listeners[subject] = subject in self._listeners, (listener, queue)
        with suppress(NatsError):
            if self._up.is_set() and not is_known:
                await self._subscribe(self.client, subject)

    async def _subscribe(self, client: Client, subject: str) -> None:
        async def deliver(message: Msg) -> None:
            await self._listeners[subject][0](message)

        await client.subscribe(subject, self._listeners[subject][1], cb=deliver)

    def _fail_forbidden_requests(self, error: Exception) -> bool:
        """Fails the requests that `error` forbids, which would otherwise time out. Returns whether there were any."""
        if not (found := FORBIDDEN.search(str(error))):
            return False
        requests = [refused for refused, subject in self._refusals.items() if subject == found["subject"].lower()]
        for refused in requests:
            if not refused.done():
                refused.set_result(None)
        return bool(requests)

    async def _connect(self, url: str) -> None:
        async def on_error(error: Exception) -> None:
            causes[:] = causes or [error]
            if self._up.is_set() and not self._fail_forbidden_requests(error):
                log.warning("trouble with the broker", error=repr(error))

        causes, is_web = list[Exception](), url.startswith("wss://")
        client = _web_client(url, self._login.proxy) if is_web else BrokerClient()
        try:
            await client.connect(
                url,
                user=self._login.user,
                password=self._login.password,
                tls=_tls_context(self._login.authority) if self._login.authority else None,
                inbox_prefix=subjects.inbox(self._site) if self._site else "_INBOX",
                connect_timeout=WEB_CONNECT_TIMEOUT if is_web else 2,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                ping_interval=REMOTE_PING if self._is_remote else LOCAL_PING,  # type: ignore[arg-type]
                max_outstanding_pings=MISSED_PINGS,
                error_cb=on_error,
            )
            version = client.connected_server_version
            check_version(f"{version.major}.{version.minor}.{version.patch}")
            for subject in list(self._listeners):
                await self._subscribe(client, subject)
        except BaseException as error:
            await _disconnect(client)
            if isinstance(error, NoServersError) and causes:  # which does not say why
                raise causes[0] from None
            raise
        self.client, self._lost = client, asyncio.Future()
        self._up.set()


def _diagnose(error: Exception, url: str) -> FedcoreError:
    """Turns a failure to connect into an error that tells the user what to do."""
    host, is_web = urlsplit(url).hostname, url.startswith("wss://")
    if isinstance(error, ssl.SSLCertVerificationError):
        return InputError(
            f"The hub's certificate is not trusted: {error.verify_message.rstrip('.')}. Check the hub's address and "
            "this machine's clock. If a proxy or an Ingress puts its own certificate in, name its authority."
        )
    if isinstance(error, SecureConnWantedError):
        return InputError("The hub offers no TLS, so the password was not sent. Check the hub's address.")
    if "authorization" in str(error).lower():
        return CredentialsError(
            "The hub refused the user name or password. They may have been revoked: ask its administrator for new ones."
        )
    if isinstance(error, BlockedError):
        return FedcoreError(str(error))
    alternative = "set HTTPS_PROXY" if is_web else "use the hub's wss:// address"
    if isinstance(error, socket.gaierror):
        return FedcoreError(f"No hub answers at {url}: the name {host} is unknown here. Correct it, or {alternative}.")
    how = "refuses the connection" if isinstance(error, ConnectionRefusedError) else "cannot be reached"
    return FedcoreError(
        f"No hub answers at {url}: its port {how}. Start it, or check the address. "
        f"If a firewall blocks that port, have it opened, or {alternative}."
    )


def _may_be_a_reload(error: Exception, found: FedcoreError) -> bool:
    """Whether a reachable broker rejected or dropped the login, as it does while it reloads its accounts."""
    if isinstance(found, InputError):
        return isinstance(found, CredentialsError)
    return isinstance(error, NatsError | ConnectionResetError | BrokenPipeError)


def _web_client(url: str, proxy: str | None) -> Client:
    from fedcore.bus.websocket import WebClient, proxy_for  # aiohttp is slow to import

    return WebClient(proxy_for(url, proxy))


@cache
def _tls_context(authority: str) -> ssl.SSLContext:
    return ssl.create_default_context(cadata=authority)


async def _disconnect(client: Client) -> None:
    with suppress(Exception):  # it may never have connected, and a silent peer never lets it finish
        await asyncio.wait_for(client.close(), 0.5)


def check_version(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < MIN_SERVER_VERSION:
        raise FedcoreError(f"nats-server {version} is too old. fedcore needs 2.9 or later.")
