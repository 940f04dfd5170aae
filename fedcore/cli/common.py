"""What the commands share: options, printing, handling of Ctrl-C, and the connection to a hub."""

import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from fedcore.core import own_code
from fedcore.core.errors import InputError
from fedcore.core.text import plain

if TYPE_CHECKING:
    from fedcore.bus.connection import Login
    from fedcore.bus.jetstream import JetStream
    from fedcore.hub.client import HubClient

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="The --out folder of a finished run.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
HubOption = Annotated[
    str | None,
    typer.Option("--hub", metavar="URL", envvar="FEDCORE_HUB", help="A hub's folder, a submitter's file, or a URL."),
]
Out = Annotated[Path, typer.Option("--out", metavar="RUN", help="The run folder. The same command resumes it.")]
Limit = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Read only a sample of N examples of each dataset.")
]
From = Annotated[
    Path | None, typer.Option("--from", metavar="RUN", help="Go on from a finished run, with more rounds or analyses.")
]
Mlflow = Annotated[str | None, typer.Option("--mlflow", metavar="URI", help="Also log the run to this MLflow store.")]
T = TypeVar("T")


def _allowed(files: list[Path] | None) -> list[Path] | None:
    own_code.allow(files or [])
    return files


Code = Annotated[
    list[Path] | None,
    typer.Option("--code", metavar="FILE.py", callback=_allowed, help="A file of your own that the run's model needs."),
]


def out(text: str) -> None:
    print(plain(text))


def err(text: str) -> None:
    print(plain(text), file=sys.stderr)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=1))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Formats a table with one line for each row. Newlines are removed, so another party's text cannot add a row."""
    rows = [[cell.replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


class Stopped(typer.Exit):
    """An exit after Ctrl-C, for which the user has already seen a message."""


@contextmanager
def stoppable(message: str) -> Iterator[None]:
    """Turns Ctrl-C and SIGTERM into `message` and the exit status 130. It also turns the library's logs off."""
    from fedcore.core.logs import log_nothing

    log_nothing()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job starts with it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    except KeyboardInterrupt:
        err(message)
        raise Stopped(130) from None


def place_for_pictures(given: Path | None, default: str, folder: Path) -> Path:
    """Where a command writes pictures of patients. Its default is never the part of a run folder that is passed on."""
    from fedcore.runs.layout import PRIVATE, is_in_safe_part, make_private_folder

    if given is None:
        is_inside = is_in_safe_part(Path(default), folder)
        return make_private_folder(folder) / "requested" / default if is_inside else Path(default)
    if is_in_safe_part(given, folder):
        err(f"Warning: {given} shows real images, and is not under {folder / PRIVATE}. Do not pass it on.")
    return given


def limit_threads() -> None:
    """Limits torch's and numpy's threads to the usable cores. Call it before they are imported."""
    from fedcore.local.cores import thread_limits, usable_cores

    os.environ.update(thread_limits(usable_cores()))


def start_computing() -> None:
    """Limits the threads and names the device, for a command that runs a model in its own process."""
    from fedcore.models.gpus import find_gpus

    limit_threads()
    err(f"Computing on {find_gpus().in_words()}.")


def at(hub: str | None, act: Callable[["HubClient"], Awaitable[T]]) -> T:
    """Connects to a hub, calls `act` with the client that suits the login, and returns its result."""
    from fedcore.hub.client import client_for
    from fedcore.hub.config import access_to

    access = access_to(hub)
    return _with_connection(access.login, lambda link: act(client_for(link, access)))


def as_administrator(hub: str | None, act: Callable[["JetStream"], Awaitable[T]]) -> T:
    """Like `at`, but it refuses a submitter's login, and gives `act` the connection itself."""
    from fedcore.bus.accounts import is_submitter
    from fedcore.hub.config import access_to

    if is_submitter((access := access_to(hub)).login):
        raise InputError("A submitter has no say in who may join. Give the hub's own login as --hub.")
    return _with_connection(access.login, act)


def _with_connection(login: "Login", act: Callable[["JetStream"], Awaitable[T]]) -> T:
    import asyncio

    from fedcore.bus.jetstream import connect

    async def connected() -> T:
        async with connect(login, retry_forever=False) as link:
            return await act(link)

    with stoppable("Stopped. The hub's runs go on."):
        return asyncio.run(connected())
