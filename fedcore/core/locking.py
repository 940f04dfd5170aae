"""A lock that keeps a folder to one fedcore at a time."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcore.core.errors import InputError
from fedcore.core.files import make_folder


@contextmanager
def held(folder: Path) -> Iterator[int]:
    """Yields the lock's descriptor. The short wait lets a killed command's processes finish dying."""
    try:
        make_folder(folder)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Give another folder.") from None
    try:
        deadline = time.monotonic() + 3
        while not _lock(descriptor):
            if time.monotonic() > deadline:
                raise InputError(f"Another fedcore is running in {folder}. Wait for it, or stop it.")
            time.sleep(0.05)
        yield descriptor
    finally:
        os.close(descriptor)


def is_held(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return not _lock(descriptor)
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
