"""MNIST on five sites, one of them ten times slower: FedBuff against FedAvg.

The fast sites are slowed too, to a share of the cores that they need not compete for.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from benchmarks.rig import digits, running
from benchmarks.rows import Row, cost

SITES, QUICK, SLOW = 5, 2.5, 25.0
FLUSHES = 24


def measure() -> Iterator[Row]:
    accuracy, seconds = asyncio.run(_best({}))
    our_accuracy, our_seconds = asyncio.run(_best({"strategy": "fedbuff", "rounds": FLUSHES}))
    row = cost("asynchrony/fedbuff", our_seconds, seconds, "s")
    yield row | {"accuracy": our_accuracy, "peerAccuracy": accuracy}


async def _best(train: dict[str, Any]) -> tuple[float, float]:
    """The test accuracy of the run's model, and the time from submitting the run to committing that model."""
    experiment = digits(train, participation={"sites": SITES})
    async with running(experiment, SITES, lambda worker: ["--slower", str(QUICK if worker else SLOW)]) as rig:
        results = await rig.results()
        passes = sorted(at for step, at in rig.commits() if step == "train")
    assert results.evaluation.test
    assert results.evaluation.test.accuracy is not None
    assert results.training
    return results.evaluation.test.accuracy, passes[results.training.best_round - 1] - rig.began
