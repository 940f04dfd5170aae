"""Tunes the garbage collector and the allocator, in fedcore's own processes but not in a caller of the Python API."""

import gc
from functools import cache
from typing import Any

GC_THRESHOLD = 20_000  # new objects between collections. Python 3.11 has 700.
TRIM_THRESHOLD, MMAP_THRESHOLD, ARENA_MAX = -1, -3, -8  # mallopt's names for its settings


def collect_rarely() -> None:
    """Makes garbage collection rarer. By default it takes a sixth of the time that torch and timm need to load."""
    gc.set_threshold(GC_THRESHOLD)


def keep_freed_memory() -> None:
    """Stops glibc from returning the large arrays that each round frees to the kernel, only to fault them back in."""
    if glibc := _glibc():
        for setting, value in {TRIM_THRESHOLD: 2**31 - 1, MMAP_THRESHOLD: 2**25, ARENA_MAX: 1}.items():
            glibc.mallopt(setting, value)


def release_freed_memory() -> None:
    if glibc := _glibc():
        glibc.malloc_trim(0)


@cache
def _glibc() -> Any:
    import ctypes
    import platform

    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
