"""Rounds of a 45 MB ResNet-18 in which no site trains, so that only the federation's own cost is left."""

import asyncio
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from benchmarks.rig import COORDINATORS, Rig, digits, running
from fedcore.local.deployment import BROKER

MODEL, ROUNDS = {"name": "resnet18", "imageSize": 40, "pretrained": False}, 5


class Idle(NamedTuple):
    seconds: float  # from one round's checkpoint to the next one's
    summing: float  # of that, from the round's first terms in the journal to its sum there
    brokering: float  # seconds of processor time that the broker uses in a round
    coordinator: int  # the peak of its memory, in bytes
    broker: int
    loading: int  # the peak of both and of the coordinator's child, which builds the model and ends before round 1
    shapes: list[tuple[int, ...]]


def idle_rounds(sites: int, workers: int, rounds: int = ROUNDS, **spec: Any) -> Idle:
    """Measures rounds without training. Times are medians, without the first round."""

    async def measured() -> Idle:
        experiment = digits({"rounds": rounds}, **{"model": MODEL, "participation": {"sites": sites}} | spec)
        async with running(experiment, workers, lambda _: ["--idle"], images=20, splits=["train"]) as rig:
            loading, used = await _watched(rig)
            weights = (await rig.results()).model.weights
            peaks = {name: peak_of(process.pid) for name, process in rig.processes.running.items()}
            commits = rig.commits()
        fits = [[at for step, at in commits if step.startswith(f"train.{n}.fit")] for n in range(2, rounds + 1)]
        return Idle(
            seconds=median(later - earlier for earlier, later in pairwise(at for s, at in commits if s == "train")),
            summing=median(max(times) - min(times) for times in fits),
            coordinator=max(peaks[name] for name in COORDINATORS),
            broker=peaks[BROKER],
            loading=loading,
            brokering=(used[max(used)] - used[min(used)]) / (max(used) - min(used)),
            shapes=[array.shape for array in weights.values() if array.dtype.kind == "f"],
        )

    return asyncio.run(measured())


async def _watched(rig: Rig) -> tuple[int, dict[int, float]]:
    """The hub's peak while a coordinator has a child, and the broker's processor time by the number of rounds done."""
    broker, *coordinators = (psutil.Process(rig.processes.running[name].pid) for name in (BROKER, *COORDINATORS))
    peak, used = 0, dict[int, float]()
    async for view in rig.control.follow(rig.name):
        if view.has_ended or view.status.failure:
            break
        if view.status.stage == "Training" and view.status.done:
            used.setdefault(view.status.done, sum(broker.cpu_times()[:2]))
        with suppress(OSError, psutil.Error):
            for one in () if view.status.checks_passed else coordinators:
                if children := one.children():
                    peak = max(peak, sum(peak_of(process.pid) for process in (broker, one, *children)))
    return peak, used


def peak_of(pid: int) -> int:
    """A process's peak resident memory, or 0 once it has ended."""
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())))
