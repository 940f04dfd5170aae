"""What the programs share: one settings file, JSON logs, and errors as sentences."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from fedcore.errors import FedcoreError
from fedcore.federation.settings import Settings
from fedcore.logs import log_as_json

S = TypeVar("S", bound=Settings)


def run_program(description: str | None, kind: type[S], serve: Callable[[S], Coroutine[Any, Any, None]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("settings", type=Path, help="a JSON file; see docs/architecture.md")
    path = parser.parse_args().settings
    log_as_json()
    for stop in (signal.SIGINT, signal.SIGTERM):  # any moment is safe to stop at, so do not wait for a computation
        signal.signal(stop, lambda number, _frame: os._exit(128 + number))
    try:
        asyncio.run(serve(kind.read(path)))
    except FedcoreError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
