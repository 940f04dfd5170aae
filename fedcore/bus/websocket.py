"""A transport for NATS over a secure WebSocket, through the web proxy if there is one.

It replaces nats-py's own, which takes no proxy and waits on a silent peer when it closes.
"""

import ssl
from typing import Any
from urllib.parse import ParseResult, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
from nats.aio.transport import Transport

from fedcore.bus.connection import BlockedError, BrokerClient

HANDSHAKE = 15.0  # seconds


class WebClient(BrokerClient):
    def __init__(self, proxy: str | None) -> None:
        super().__init__()
        self._proxy = proxy

    async def _connect_to_server(self, s: Any) -> None:
        self._transport = WebSocket(self._proxy)
        await self._transport.connect_tls(s.uri, self.ssl_context, 0, 0)
        self._transport_encrypted = True


def proxy_for(url: str, chosen: str | None) -> str | None:
    """Returns the proxy to use. The default is HTTPS_PROXY, unless NO_PROXY names the host."""
    if chosen is None and not proxy_bypass_environment(urlsplit(url).netloc):
        chosen = getproxies_environment().get("https")
    return f"http://{chosen}" if chosen and "://" not in chosen else chosen or None


def without_password(proxy: str) -> str:
    return proxy.partition("://")[2].rpartition("@")[2].rstrip("/")


class WebSocket(Transport):
    def __init__(self, proxy: str | None) -> None:
        self._proxy, self._pending = proxy, list[bytes]()
        self._session: aiohttp.ClientSession | None = None
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._is_closed = False

    async def connect(self, uri: ParseResult, buffer_size: int, connect_timeout: int) -> None:
        raise BlockedError("A WebSocket without TLS would show the password. Write wss:// in the hub's address.")

    async def connect_tls(
        self, uri: str | ParseResult, ssl_context: ssl.SSLContext, buffer_size: int, connect_timeout: int
    ) -> None:
        url = uri if isinstance(uri, str) else uri.geturl()
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=HANDSHAKE))
        try:
            self._socket = await self._session.ws_connect(url, ssl=ssl_context, proxy=self._proxy, max_msg_size=0)
        except BaseException as error:
            await self._session.close()
            if isinstance(error, aiohttp.ClientError | ValueError | TimeoutError):
                raise self._explained(error, urlsplit(url).netloc) from None
            raise

    def write(self, payload: bytes) -> None:
        self._pending.append(payload)

    def writelines(self, payload: list[bytes]) -> None:
        self._pending += payload

    async def drain(self) -> None:
        content, self._pending = b"".join(self._pending), []
        try:
            if content and self._socket:
                await self._socket.send_bytes(content)
        except aiohttp.ClientError as error:
            raise ConnectionError(repr(error)) from None

    async def read(self, buffer_size: int) -> bytes:
        message = await self._socket.receive() if self._socket else None
        if message and message.type == aiohttp.WSMsgType.BINARY:
            return message.data
        self._is_closed = True
        return b""

    async def readline(self) -> bytes:
        """Reads one message. During login, the server sends each line in a message of its own."""
        return await self.read(0)

    def close(self) -> None:
        self._is_closed = True

    async def wait_closed(self) -> None:
        if self._session:
            await self._session.close()

    def at_eof(self) -> bool:
        return self._is_closed

    def __bool__(self) -> bool:
        return self._socket is not None

    def _explained(self, error: Exception, hub: str) -> OSError:
        proxy = f"The proxy {without_password(self._proxy)}" if self._proxy else None
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return error.certificate_error  # type: ignore[return-value]
        if isinstance(error, aiohttp.ClientHttpProxyError):
            if error.status in (401, 407):
                return BlockedError(f"{proxy} wants another login. Write it as http://USER:PASSWORD@HOST:PORT.")
            failed = f"{proxy} did not connect to {hub} (HTTP {error.status})."
            if error.status < 500:
                return BlockedError(f"{failed} Ask its administrator to allow that.")
            return BlockedError(f"{failed} Check that the hub is up, and its address.")
        if isinstance(error, aiohttp.WSServerHandshakeError):
            return BlockedError(
                f"{hub} gave no WebSocket (HTTP {error.status}). Check the address, and any proxy on the way."
            )
        if isinstance(error, aiohttp.ClientConnectorSSLError):
            return BlockedError(f"{hub} does not answer with TLS. Check the port: a wss:// address has its own.")
        if proxy:
            return BlockedError(f"{proxy} does not answer. Check HTTPS_PROXY, or the site's proxy.")
        cause = getattr(error, "os_error", None) or error
        return cause if isinstance(cause, OSError) else ConnectionError(repr(error))
