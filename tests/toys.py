"""A task whose sums can be checked by eye, and that goes wrong on request."""

import errno
import time
from collections import Counter
from typing import Annotated, ClassVar

import numpy as np

from fedcore.core.errors import DataError
from fedcore.core.values import Array, Value
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import Task, task

THIRD = "Tartu Ülikool.*>"
SITES = {"a": 1.0, "b": 10.0, THIRD: 100.0}
FIVE = {**SITES, "d": 1000.0, "e": -0.25}
WIDE = 40_000  # wide enough to travel as a blob

computed, finished = Counter(), Counter()
ailing = {}  # the error that each site raises for now
held_up = set()  # sites that do not finish for now


def reset():
    for record in (computed, finished, ailing, held_up):
        record.clear()


def full_disk():
    return OSError(errno.ENOSPC, "No space left on device")


class Share(Value):
    values: Array
    examples: Annotated[float, Bounds(low=1)] = 1


@task
class Scale(Task[Share]):
    by: float = 1
    faults: dict[str, str] = {}  # noqa: RUF012

    def run(self, site) -> Share:
        computed[site.name] += 1
        if site.name in ailing:
            raise ailing[site.name]
        while site.name in held_up:
            site.progress(1, 2)
            time.sleep(0.01)
        site.progress(1, 2)  # or a task that was dropped during the last sleep would still finish
        fault = self.faults.get(site.name)
        if fault in ("crash", "file"):
            raise (ValueError if fault == "crash" else DataError)("patient-17.png")
        value = np.nan if fault == "nan" else self.by * FIVE[site.name]
        finished[site.name] += 1
        width = {"shape": 3, "huge": 2 * WIDE}.get(fault, WIDE)
        return Share(values=np.full(width, value), examples=int(fault != "empty"))

    def zero(self):
        return Share(values=np.zeros(WIDE), examples=0)


@task
class Peek(Scale):
    work: ClassVar[str] = "thumbnails"


async def double_until(fed, limit, before_pass=lambda state: None):
    """A loop that adds the sites' sum 1, 2, 4, … times. It ends at (limit - 1) times that sum."""

    async def step(fed, state):
        before_pass(state)
        total = await fed.sum("scale", Scale(by=state.examples))
        return Share(values=state.values + total.values, examples=2 * state.examples)

    return await fed.loop("double", Share(values=np.zeros(WIDE)), step, until=lambda state: state.examples >= limit)
