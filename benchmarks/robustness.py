"""MNIST on five sites, of which a Byzantine one reverses its updates and scales them by ten, against clean FedAvg."""

import asyncio
from collections.abc import Iterator

from benchmarks.rig import digits, running
from benchmarks.rows import Row, merit
from fedcore.spec.train import ROBUST

SITES, SCALE = 5, 10


def measure() -> Iterator[Row]:
    clean = asyncio.run(_accuracy("fedavg", []))
    for strategy in ("fedavg", *ROBUST):
        attacked = asyncio.run(_accuracy(strategy, ["--flip", str(SCALE)]))
        yield merit(f"robustness/{strategy}", attacked, clean, "accuracy")


async def _accuracy(strategy: str, handicap: list[str]) -> float:
    async with running(digits({"strategy": strategy}, participation={"sites": SITES}), 1, lambda _: handicap) as rig:
        test = (await rig.results()).evaluation.test
    assert test
    assert test.accuracy is not None
    return test.accuracy
