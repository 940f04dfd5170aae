"""Who may use a console: whoever has its token or, behind a proxy that signs people in, whoever that proxy names.

A browser also sends its cookies when another site's page makes the request. So a request from another origin is
refused, and so is one under a host name that is not the console's, which is how DNS rebinding would arrive.
"""

import hmac
import ipaddress
import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from aiohttp import web
from yarl import URL

from fedcore.core.errors import InputError

NO_TOKEN = "This page needs its token. Open the whole address that the command printed when it started."


class Visitor(NamedTuple):
    name: str | None = None  # as the proxy gives it
    is_administrator: bool = True


@dataclass(frozen=True)
class Gate:
    """A console's address and authentication."""

    host: str = "127.0.0.1"  # to listen on
    port: int = 0  # 0 takes any that is free
    url: str | None = None  # by which people reach it through a proxy
    user_header: str | None = None  # in which that proxy names them
    administrators: tuple[str, ...] = ()  # among those people
    token: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)

    def __post_init__(self) -> None:
        if self.user_header and not self.is_on_loopback:
            raise InputError(
                "Anyone who reaches the port could forge --user-header. Keep --host on loopback, beside the proxy."
            )
        if self.administrators and not self.user_header:
            raise InputError("--administrator is one of the people that a proxy names. Add --user-header.")
        if self.url and not _is_an_origin(self.url):
            raise InputError(
                f"--url cannot be {self.url!r:.80}. Give one without a path, such as https://console.example.org."
            )

    @property
    def is_on_loopback(self) -> bool:
        return _is_loopback(self.host)

    def address(self, port: int) -> str:
        host = "localhost" if self.host in ("0.0.0.0", "::") else self.host
        url = URL(self.url).with_path("/") if self.url else URL.build(scheme="http", host=host, port=port, path="/")
        return str(url if self.user_header else url.with_query(token=self.token))

    def admit(self, request: web.Request) -> Visitor:
        """Returns who made the request, or raises the HTTP error that refuses it."""
        self._check_origin(request)
        if self.user_header:
            if len(names := request.headers.getall(self.user_header, [])) != 1 or not names[0]:
                raise web.HTTPUnauthorized(text="The proxy in front of this page has not said who you are.")
            return Visitor(names[0], names[0] in self.administrators)
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not any(map(self._is_token, (request.query.get("token"), bearer, request.cookies.get(self._cookie)))):
            raise web.HTTPUnauthorized(text=NO_TOKEN)
        return Visitor()

    def remember(self, request: web.Request, response: web.StreamResponse) -> None:
        """Moves the token from the address into a cookie, which no script can read."""
        if not self.user_header and self._is_token(request.query.get("token")):
            is_secure = (self.url or "").startswith("https:")
            response.set_cookie(self._cookie, self.token, httponly=True, samesite="Strict", secure=is_secure)

    @property
    def _cookie(self) -> str:
        """The cookie's name. It differs for each console on a machine, since cookies do not tell ports apart."""
        return f"fedcore-{hmac.digest(self.token.encode(), b'cookie', 'sha256').hex()[:8]}"

    def _is_token(self, given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), self.token.encode())

    def _check_origin(self, request: web.Request) -> None:
        public, own = URL(self.url) if self.url else None, f"http://{request.host}"
        host = URL(own).host or "" if _is_an_origin(own) else ""
        if (self.is_on_loopback or public) and not (_is_loopback(host) or (public and host == public.host)):
            raise web.HTTPForbidden(text="This console does not answer under that name. Start it with --url.")
        is_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
        is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and not is_link
        if is_foreign or request.headers.get("Origin", own) not in (own, public and str(public.origin())):
            raise web.HTTPForbidden(text="This console answers only its own pages.")


def _is_an_origin(text: str) -> bool:
    try:
        return (url := URL(text)).scheme in ("http", "https") and bool(url.host) and url.path_qs == "/"
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
