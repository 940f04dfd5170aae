"""Shares the machine's cores and GPUs among worker processes. Too many threads can make torch ten times slower."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedcore.spec.experiment import Spec

CORES_PER_WORKER = 4  # with fewer, another copy of the models costs more memory than it saves time
SPINS = 1000  # before an idle thread sleeps. OpenMP's 300,000 keep another program's threads off the cores.
# Light work is small_cnn on images of up to LIGHT_SIZE pixels a side, without concepts.
LIGHT_SIZE, SITES_PER_LIGHT_WORKER, MEMORY_PER_LIGHT_WORKER = 64, 2, 2 * 2**30


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns the fewest cores that the scheduler, a container's quota and OMP_NUM_THREADS allow."""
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


def workers_and_threads(sites: int, cores: int, spec: "Spec | None" = None, gpus: int = 0) -> tuple[int, int]:
    """Returns the number of workers, and of threads for each.

    Light work hardly gains from a second thread, so it gets a worker for each core, as far as the memory allows.
    """
    workers = max(1, cores // CORES_PER_WORKER, min(gpus, cores))
    if spec and spec.model.name == "small_cnn" and (spec.model.image_size or 0) <= LIGHT_SIZE and spec.concepts is None:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        workers = max(workers, min(cores, sites // SITES_PER_LIGHT_WORKER, memory // MEMORY_PER_LIGHT_WORKER))
    workers = min(sites, workers)
    return workers, cores // workers


def gpus_of_each(workers: int, gpus: list[int]) -> list[list[int]]:
    """Assigns the GPUs. Workers share one if there are too few, and have several if there are spare ones."""
    return [gpus[index % len(gpus) :: workers] if gpus else [] for index in range(workers)]


def thread_limits(threads: int) -> dict[str, str]:
    """Returns the environment that limits threads. numpy gets one, as its idle threads would spin beside torch's."""
    single = {"OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    waiting = {} if {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & set(os.environ) else {"GOMP_SPINCOUNT": str(SPINS)}
    return {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), **single, **waiting}
