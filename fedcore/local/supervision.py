"""Keeps a machine's programs running while something else is awaited."""

import asyncio
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from fedcore.local.deployment import BROKER
from fedcore.local.processes import Processes

TICK = 0.1
FULL, ROOMY = 16 * 2**20, 64 * 2**20  # free bytes


async def supervise(processes: Processes, store: Path, say: Callable[[str], None]) -> NoReturn:
    """Restarts whatever dies. A broker that meets a full disk turns its store off for good, so it is stopped first."""
    while True:
        if shutil.disk_usage(store).free < FULL:
            processes.kill(BROKER)
            say(f"Paused: the disk that holds {store} is full. Free {ROOMY >> 20} MiB, and it goes on by itself.")
            while shutil.disk_usage(store).free < ROOMY:  # noqa: ASYNC110
                await asyncio.sleep(1)
            say("There is space again. Going on.")
            processes.start(processes.programs[BROKER])
        processes.revive(say)
        await asyncio.sleep(TICK)
