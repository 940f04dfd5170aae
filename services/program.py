"""What the programs share: one settings file, JSON logs, probes, and errors as sentences."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from fedcore.bus.settings import ProgramSettings
from fedcore.core.aio import alongside
from fedcore.core.errors import FedcoreError
from fedcore.core.logs import log_as_json
from fedcore.core.process import collect_rarely

from .health import Health
from .memory import reuse_freed_memory

S = TypeVar("S", bound=ProgramSettings)


def run_program(
    description: str | None, read: Callable[[Path], S], serve: Callable[[S, Health], Coroutine[Any, Any, None]]
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("settings", type=Path, help="see docs/reference/services.md")
    path = parser.parse_args().settings
    log_as_json()
    collect_rarely()

    async def probed(settings: S) -> None:
        async with (health := Health()).served(settings.probes), alongside(reuse_freed_memory()):
            await serve(settings, health)

    try:
        asyncio.run(_until_stopped(probed(read(path))))
    except FedcoreError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)


async def _until_stopped(service: Coroutine[Any, Any, None]) -> None:
    """Any moment is safe to stop at, so a signal leaves time to hand a lease over, but not to finish a computation."""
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
