"""Shares the machine's cores among worker processes. More threads than cores can make torch ten times slower."""

import os
from pathlib import Path

CORES_PER_WORKER = 4  # with fewer, another copy of the models costs more memory than it saves time


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The least of what the scheduler, a container's quota and OMP_NUM_THREADS allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        limits.append(int(asked))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
        except (OSError, ValueError):  # no such controller, or "max"
            continue
        if quota > 0:
            limits.append(quota // period)
    return max(1, min(limits))


def workers_and_threads(sites: int, cores: int) -> tuple[int, int]:
    workers = min(sites, max(1, cores // CORES_PER_WORKER))
    return workers, cores // workers


def thread_limits(threads: int) -> dict[str, str]:
    """numpy's own pool gets one thread: its work is small, and its idle threads would spin beside torch's."""
    single = {"OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    return {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), **single}
