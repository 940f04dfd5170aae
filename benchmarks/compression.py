"""What compressing the updates costs in accuracy on MNIST, and saves in bytes and time for ResNet-18 on a slow link."""

import asyncio
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from benchmarks.data import real_data
from benchmarks.idle import MODEL
from benchmarks.rig import digits, running
from benchmarks.rows import Row, cost, merit
from benchmarks.runs import run
from fedcore.site.audit_log import audit_log

FOLDER, COMPRESSIONS, SEEDS = Path("build/compression"), (None, "float16", "int8"), range(2)
LINK = 50e6 / 8  # bytes a second, each way


def measure() -> Iterator[Row]:
    costs = {compression: asyncio.run(_on_a_slow_link(compression)) for compression in COMPRESSIONS}
    for compression in COMPRESSIONS[1:]:
        yield cost(f"compression/{compression}/bytes", costs[compression][0], costs[None][0], "bytes an update")
        yield cost(f"compression/{compression}/round", costs[compression][1], costs[None][1], "s a round")
    plain = [_accuracy(None, seed) for seed in SEEDS]
    for compression in COMPRESSIONS[1:]:
        ours = [_accuracy(compression, seed) for seed in SEEDS]
        row = merit(f"compression/{compression}/accuracy", fmean(ours), fmean(plain), "accuracy")
        yield row | {"bySeed": [ours, plain]}


async def _on_a_slow_link(compression: str | None) -> tuple[float, float]:
    experiment = digits({"rounds": 3, "compression": compression}, model=MODEL, participation={"sites": 2})
    async with running(experiment, workers=2, images=64, splits=["train"], bytes_per_second=LINK) as rig:
        await rig.results()
        sizes = [line.bytes for line in audit_log(rig.folder / "site-1") if line.kind == "train"]
        ends = [at for step, at in rig.commits() if step == "train"]
    return fmean(sizes), median(later - earlier for earlier, later in pairwise(ends))


def _accuracy(compression: str | None, seed: int) -> float:
    experiment, data = digits({"compression": compression}, seed=seed).as_written(), real_data("mnist")
    summary = run(FOLDER / f"{compression}-{seed}", experiment, "--data", data, "--sites", 4, threads=None)
    return summary["test"]["accuracy"]
