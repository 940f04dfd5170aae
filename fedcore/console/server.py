"""What both consoles share: the server, the pages' shell, and errors as pages.

A live page asks for itself about once a second, and `console.js` swaps in the parts that have changed. So every
page works without a script, and whatever a user or a site has named is escaped in one place, by the templates.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, NoReturn, TypeVar

from aiohttp import web
from jinja2 import Environment

from fedcore.console.gate import Gate, Visitor
from fedcore.core.errors import FedcoreError, InputError
from fedcore.report.page import templates

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
VISITOR, SHELL = web.RequestKey("visitor", Visitor), web.AppKey("shell", dict[str, Any])
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
T = TypeVar("T")


class NotFoundError(InputError):
    """Answered with 404. It is also raised for what a visitor may not read, so that its existence stays hidden."""


class NotAllowedError(InputError):
    """Answered with 403."""


class Paged(NamedTuple):
    """One page of a long list."""

    items: Sequence[Any]
    number: int
    pages: int


def application(
    gate: Gate, routes: Iterable[web.RouteDef], shell: dict[str, Any], max_bytes: int = 2**20
) -> web.Application:
    """The routes behind the gate. `shell` has what every page shows: its `heading`, and its `menu` of links."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        request[VISITOR] = gate.admit(request)
        try:
            response = await handler(request)
        except FedcoreError as error:
            statuses = {NotFoundError: 404, NotAllowedError: 403, InputError: 400, FedcoreError: 503}
            status = next(status for kind, status in statuses.items() if isinstance(error, kind))
            response = _error_page(request, status, str(error))
        except OSError as error:  # a full disk, or a file that may not be read
            response = _error_page(request, 500, f"{error.filename or 'fedcore'}: {error.strerror or error}.")
        gate.remember(request, response)
        return response

    async def protect(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(HEADERS)

    async def script(_: web.Request) -> web.Response:
        return web.Response(text=files(__package__).joinpath("console.js").read_text(), content_type="text/javascript")

    app = web.Application(middlewares=[guard], client_max_size=max_bytes)
    app[SHELL] = shell
    app.on_response_prepare.append(protect)
    app.add_routes([*routes, web.get("/console.js", script)])
    return app


async def serve(app: web.Application, gate: Gate, announce: Callable[[str], None]) -> NoReturn:
    """Serves until it is cancelled. It keeps no access log, as an address may hold the token."""
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
    try:
        try:
            await web.TCPSite(runner, gate.host, gate.port).start()
        except OSError as error:
            raise InputError(
                f"Cannot listen on {gate.host}, port {gate.port}: {error.strerror}. Choose another."
            ) from None
        announce(gate.address(runner.addresses[0][1]))
        await asyncio.Future[NoReturn]()
    finally:
        await runner.cleanup()


def rendered(template: str, **variables: Any) -> str:
    return _templates().get_template(f"console/templates/{template}.html.jinja").render(variables)


def page(request: web.Request, template: str, /, **variables: Any) -> web.Response:
    """Renders a page with an ETag, or answers 304 if it has not changed since the browser last asked."""
    here = request.rel_url.without_query_params("token")
    shell = request.app[SHELL] | {"visitor": request[VISITOR], "here": here, "trouble": None}
    body = rendered(template, **shell | variables).encode(errors="replace")
    tag = f'"{hashlib.sha256(body).hexdigest()[:32]}"'
    if request.headers.get("If-None-Match") == tag:
        return web.Response(status=304, headers={"ETag": tag})
    return web.Response(body=body, content_type="text/html", charset="utf-8", headers={"ETag": tag})


def _error_page(request: web.Request, status: int, message: str) -> web.Response:
    (response := page(request, "error", message=message)).set_status(status)
    return response


def see(place: str) -> web.Response:
    """A redirect that answers a form, so that reloading the page does not send the form again."""
    return web.Response(status=303, headers={"Location": place})


def paged(request: web.Request, items: Sequence[Any], size: int) -> Paged:
    pages, given = max(1, -(-len(items) // size)), request.query.get("page", "")
    number = min(pages, max(1, int(given))) if given.isdecimal() and len(given) < 10 else 1
    return Paged(items[(number - 1) * size : number * size], number, pages)


@cache
def _templates() -> Environment:
    return templates()
