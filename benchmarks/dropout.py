"""MNIST on 10 sites, of which a different 3 never answer in each round, against the same run with all of them."""

import asyncio
from collections.abc import Iterator

from benchmarks.rig import digits, running
from benchmarks.rows import Row, merit

SITES, DROPPING, SEEDS = 10, 3, (0, 1, 2)


def measure() -> Iterator[Row]:
    for seed in SEEDS:
        whole, dropping = (asyncio.run(_accuracy(seed, count)) for count in (0, DROPPING))
        yield merit(f"dropout/seed-{seed}", dropping, whole, "accuracy")


async def _accuracy(seed: int, dropping: int) -> float:
    participation = {"sites": SITES, "quorum": SITES - dropping, "deadline": "6s"}
    experiment = digits(seed=seed, participation=participation)
    async with running(experiment, 2, lambda _: ["--drop", str(dropping), str(SITES)]) as rig:
        results = await asyncio.wait_for(rig.results(), 900)  # a machine too busy for the deadline can leave it waiting
    assert results.evaluation.test
    assert results.evaluation.test.accuracy is not None
    assert results.training
    assert len(results.steps["test"].counted) == SITES, "both runs must be tested on the same images"
    assert {len(record.attendance.missing) for record in results.training.history.rounds} == {dropping}
    return results.evaluation.test.accuracy
