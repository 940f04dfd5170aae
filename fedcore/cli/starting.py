"""What a command does before it imports the rest."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

EXTRAS = {"aiohttp", "rich", "tornado"}  # nats-py, structlog and tenacity load them if they can, for parts we never use


@contextmanager
def importing_quickly() -> Iterator[None]:
    """Most of a short command's time goes into imports.

    In the block the extras seem absent, and nothing looks for cycles. Later imports get them.
    """
    hidden = EXTRAS - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]


def limit_threads() -> None:
    from fedcore.local.cores import thread_limits, usable_cores

    os.environ.update(thread_limits(usable_cores()))
