"""What the programs share: one settings file, JSON logs, health probes, metrics, and errors without tracebacks."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fedcore.bus.settings import Probes, ProgramSettings
from fedcore.core import prometheus
from fedcore.core.aio import alongside
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.logs import log_as_json
from fedcore.core.process import collect_rarely, keep_freed_memory, release_freed_memory

RELEASE_MEMORY_EVERY = 30.0  # seconds

S = TypeVar("S", bound=ProgramSettings)


class Health:
    """A program's probes and metrics. They are served from its event loop, so a program that hangs fails them."""

    def __init__(self) -> None:
        self.unready_reason: Callable[[], str | None] = lambda: "It is starting, or waiting for the broker."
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

        async def metrics(_: Any) -> web.Response:
            return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

        app = web.Application()
        app.add_routes([web.get("/livez", live), web.get("/readyz", ready), web.get("/metrics", metrics)])
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
        try:
            try:
                await web.TCPSite(runner, probes.host, probes.port).start()
            except OSError as error:
                raise InputError(f"Cannot serve probes on port {probes.port} ({error.strerror}). Change it.") from None
            yield
        finally:
            await runner.cleanup()


def run_program(
    description: str | None, read: Callable[[Path], S], serve: Callable[[S, Health], Coroutine[Any, Any, None]]
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("settings", type=Path, help="see docs/reference/services.md")
    path = parser.parse_args().settings
    log_as_json()
    collect_rarely()

    async def probed(settings: S) -> None:
        async with (health := Health()).served(settings.probes), alongside(_reuse_freed_memory()):
            await serve(settings, health)

    try:
        asyncio.run(_until_stopped(probed(read(path))))
    except FedcoreError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)


async def _until_stopped(service: Coroutine[Any, Any, None]) -> None:
    """Runs until a signal, and then leaves time to hand over a lease. It is safe to stop in mid-computation."""
    serving, signals = asyncio.create_task(service), asyncio.Queue[int]()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    signalled = asyncio.create_task(signals.get())
    await asyncio.wait([serving, signalled], return_when=asyncio.FIRST_COMPLETED)
    if signalled.done():
        serving.cancel()
        await asyncio.wait([serving], timeout=1)
        os._exit(128 + signalled.result())
    serving.result()


async def _reuse_freed_memory() -> None:
    keep_freed_memory()
    while True:
        await asyncio.sleep(RELEASE_MEMORY_EVERY)
        await asyncio.to_thread(release_freed_memory)
