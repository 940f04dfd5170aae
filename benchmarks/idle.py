"""Rounds of a 45 MB ResNet-18 in which no site trains, so that only the federation's own cost is left."""

import asyncio
import re
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.rig import COORDINATORS, digits, running
from fedcore.local.deployment import BROKER

MODEL, ROUNDS = {"name": "resnet18", "imageSize": 40, "pretrained": False}, 5


class Idle(NamedTuple):
    seconds: float  # from one round's checkpoint to the next one's
    summing: float  # of that, from the round's first terms in the journal to its sum there
    coordinator: int  # the peak of its memory, in bytes
    broker: int
    shapes: list[tuple[int, ...]]


def idle_rounds(sites: int, workers: int, rounds: int = ROUNDS, **spec: Any) -> Idle:
    """Times are medians, without the first round."""

    async def measured() -> Idle:
        experiment = digits({"rounds": rounds}, **{"model": MODEL, "participation": {"sites": sites}} | spec)
        async with running(experiment, workers, lambda _: ["--idle"], images=20, splits=["train"]) as rig:
            weights = (await rig.results()).model.weights
            peaks = {name: peak_of(process.pid) for name, process in rig.processes.running.items()}
            commits = rig.commits()
        fits = [[at for step, at in commits if step.startswith(f"train.{n}.fit")] for n in range(2, rounds + 1)]
        return Idle(
            seconds=median(later - earlier for earlier, later in pairwise(at for s, at in commits if s == "train")),
            summing=median(max(times) - min(times) for times in fits),
            coordinator=max(peaks[name] for name in COORDINATORS),
            broker=peaks[BROKER],
            shapes=[array.shape for array in weights.values() if array.dtype.kind == "f"],
        )

    return asyncio.run(measured())


def peak_of(pid: int) -> int:
    """Of its resident memory. 0 once it has ended."""
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())))
