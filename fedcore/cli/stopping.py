"""How a command that keeps running ends on Ctrl-C."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from fedcore.cli.printing import err


class Stopped(typer.Exit):
    """The user has been told what became of the command."""


@contextmanager
def stoppable(farewell: str) -> Iterator[None]:
    from fedcore.logs import log_nothing

    log_nothing()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job starts with it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    except KeyboardInterrupt:
        err(farewell)
        raise Stopped(130) from None
