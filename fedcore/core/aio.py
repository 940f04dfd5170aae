"""Helpers that wait for asyncio's tasks and events, and stop them."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

Work = Coroutine[Any, Any, Any]


async def until_set(event: asyncio.Event, at_most: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(at_most):
            await event.wait()


async def stop(*tasks: asyncio.Task[Any]) -> None:
    """Cancels tasks repeatedly until they have ended, as nats-py can swallow a cancellation."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=1)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # marks the exception as retrieved


@asynccontextmanager
async def alongside(*works: Work) -> AsyncIterator[None]:
    """Runs `works` for as long as the block lasts. An error in one ends the block, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
            try:
                yield
            finally:
                await stop(*tasks)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def first_of(*works: Work) -> Any:
    """Returns the result of the first coroutine to end, and cancels the others."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await stop(*tasks)


def run_sync(work: Work) -> Any:
    """Works like `asyncio.run`, but also inside a running loop, as in a notebook. An interrupt cancels the work."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _in_another_thread(work)
    return asyncio.run(work)


def _in_another_thread(work: Work) -> Any:
    interrupted = threading.Event()

    async def until_interrupted() -> None:
        while not interrupted.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, first_of(work, until_interrupted())).result()
        finally:
            interrupted.set()
