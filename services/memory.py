"""Each round frees the same large arrays, which glibc would hand to the kernel and then fault back in."""

import asyncio
import ctypes
import platform

TRIM_THRESHOLD, MMAP_THRESHOLD, ARENA_MAX = -1, -3, -8  # mallopt's names for its settings
GIVE_BACK_EVERY = 30.0  # seconds
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    if GLIBC:
        for setting, value in {TRIM_THRESHOLD: 2**31 - 1, MMAP_THRESHOLD: 2**25, ARENA_MAX: 1}.items():
            GLIBC.mallopt(setting, value)


async def reuse_freed_memory() -> None:
    keep_freed_memory()
    while GLIBC:
        await asyncio.sleep(GIVE_BACK_EVERY)
        await asyncio.to_thread(GLIBC.malloc_trim, 0)
