"""What kill -9 of a run's coordinator costs, early and late in the run. Small sites keep the rounds short."""

import asyncio
import time
from collections.abc import Iterator
from datetime import datetime
from statistics import median
from typing import Any

from benchmarks.rig import Rig, digits, running

EARLY, LATE, KILLS = 4, 400, 5


def measure() -> Iterator[dict[str, Any]]:
    yield asyncio.run(_measure())


async def _measure() -> dict[str, Any]:
    async with running(digits({"rounds": LATE + 60}, participation={"sites": 3}), 1, images=60) as rig:
        early = [await _kill(rig, EARLY + number) for number in range(KILLS)]
        late = [await _kill(rig, LATE + number) for number in range(KILLS)]
        await rig.results()
        computed = [(line["site"], line["step"]) for line in rig.logged("worker", "computed")]
    at_first, at_last = (median(resuming for _, resuming in kills) for kills in (early, late))
    return {
        "name": "recovery/resume",
        "ours": at_last,
        "peer": at_first,
        "unit": "s",
        "ratio": at_first / at_last,
        "takeovers": [takeover for takeover, _ in early + late],
        "tasksRepeated": len(computed) - len(set(computed)),
    }


async def _kill(rig: Rig, at_round: int) -> tuple[float, float]:
    """The seconds until the replica's first commit: from the kill, and from its taking the lease."""
    await rig.until_round(at_round)
    holder = (await rig.control.find(rig.name)).status.holder
    assert holder
    rig.processes.kill(holder.name)
    killed = time.time()

    def first(event: str) -> float | None:
        times = (datetime.fromisoformat(line["timestamp"]).timestamp() for line in rig.logged("coordinator", event))
        return min((moment for moment in times if moment > killed), default=None)

    while not ((took := first("took the lease")) and (committed := first("committed"))):  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    rig.processes.start(rig.processes.programs[holder.name])
    await rig.until_round((await rig.control.find(rig.name)).status.done + 1)
    return committed - killed, committed - took
