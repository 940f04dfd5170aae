"""A program's probes and metrics. They are served from its event loop, so a program that hangs fails them."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fedcore.bus.settings import Probes
from fedcore.core import prometheus
from fedcore.core.errors import InputError

Hindrance = Callable[[], str | None]  # says why the program cannot do its work just now


class Health:
    def __init__(self) -> None:
        self.unready_reason: Hindrance = lambda: "It is starting, or waiting for the broker."
        prometheus.READY.set_function(lambda: self.unready_reason() is None)

    @asynccontextmanager
    async def served(self, probes: Probes | None) -> AsyncIterator[None]:
        if probes is None:
            yield
            return
        from aiohttp import web

        async def live(_: Any) -> web.Response:
            return web.Response(text="ok")

        async def ready(_: Any) -> web.Response:
            unready_reason = self.unready_reason()
            return web.Response(text=unready_reason or "ok", status=503 if unready_reason else 200)

        async def figures(_: Any) -> web.Response:
            return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

        app = web.Application()
        app.add_routes([web.get("/livez", live), web.get("/readyz", ready), web.get("/metrics", figures)])
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
        try:
            try:
                await web.TCPSite(runner, probes.host, probes.port).start()
            except OSError as error:
                raise InputError(f"Cannot serve probes on port {probes.port} ({error.strerror}). Change it.") from None
            yield
        finally:
            await runner.cleanup()
