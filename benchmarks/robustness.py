"""MNIST on five sites, of which a Byzantine one reverses its updates and scales them by ten, against clean FedAvg."""

import asyncio
from collections.abc import Iterator
from typing import Any

from benchmarks.rig import digits, running
from fedcore.spec.train import ROBUST

SITES, SCALE = 5, 10


def measure() -> Iterator[dict[str, Any]]:
    clean = asyncio.run(_accuracy("fedavg", []))
    for strategy in ("fedavg", *ROBUST):
        attacked = asyncio.run(_accuracy(strategy, ["--flip", str(SCALE)]))
        yield {
            "name": f"robustness/{strategy}",
            "ours": attacked,
            "peer": clean,
            "unit": "accuracy",
            "ratio": attacked / clean,
        }


async def _accuracy(strategy: str, handicap: list[str]) -> float:
    async with running(digits({"strategy": strategy}, participation={"sites": SITES}), 1, lambda _: handicap) as rig:
        test = (await rig.results()).evaluation.test
    assert test
    assert test.accuracy is not None
    return test.accuracy
