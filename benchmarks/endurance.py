"""The store's size and each process's memory over 500 rounds: the most in rounds 400-499 against 100-199."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.rig import Rig, digits, running
from benchmarks.rows import MIB, Row, cost

ROUNDS, EARLY, LATE = 500, range(100, 200), range(400, 500)


def measure() -> Iterator[Row]:
    samples = asyncio.run(_samples())
    for name in samples[0][1]:
        early, late = (max(sizes[name] for done, sizes in samples if done in rounds) / MIB for rounds in (EARLY, LATE))
        yield cost(f"endurance/{name}", late, early, "MiB")


async def _samples() -> list[tuple[int, dict[str, int]]]:
    samples = []
    async with running(digits({"rounds": ROUNDS}, participation={"sites": 3}), 1, images=60) as rig:
        await rig.until_round(1)
        while (status := (await rig.control.find(rig.name)).status).stage == "Training":
            samples.append((status.done, await _sizes(rig)))
            await asyncio.sleep(0.05)
        await rig.results()
    return samples


async def _sizes(rig: Rig) -> dict[str, int]:
    streams = {name: state["bytes"] for name, state in (await rig.control.hub.js.streams()).items()}
    return {
        "store/journal": streams.pop("JOURNAL"),
        "store/the rest": sum(streams.values()),
        "disk/broker": _on_disk(rig.folder / "broker"),
        "disk/site": _on_disk(rig.folder / "site-1"),
        **{f"memory/{name}": psutil.Process(p.pid).memory_info().rss for name, p in rig.processes.running.items()},
    }


def _on_disk(folder: Path) -> int:
    total = 0
    with suppress(FileNotFoundError):  # files come and go
        for path in folder.rglob("*"):
            total += path.stat().st_size
    return total
