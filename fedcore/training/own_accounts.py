"""Under secure aggregation the hub cannot keep a ledger, so each site keeps its own account.

A round's weights are known only once it has closed. So a site stages its latest update beside its total, and a later
task tells it what each round was divided by.
"""

from typing import ClassVar

import numpy as np

from fedcore.federation.site import Site
from fedcore.federation.state import staged
from fedcore.federation.tasks import Task, task
from fedcore.models.accounts import OwnAccount
from fedcore.models.classifier import Weights
from fedcore.models.contributions import Layout
from fedcore.training.fedavg import Update
from fedcore.values import Array, Nothing, Value


@staged("Running")
class Running(Value):
    earlier: Array
    latest: Array  # not yet divided
    round: int  # of the latest, from 0


def enter(site: Site, update: Update, before: Weights, layout: Layout, divisors: list[float]) -> None:
    statistics = {name: summed - update.examples * before[name] for name, summed in update.statistics.items()}
    latest = layout.vector(update.change | statistics)
    site.state.stage(Running(earlier=_total(site, layout, divisors), latest=latest, round=len(divisors)))


@task("CloseAccount")
class CloseAccount(Task[Nothing]):
    """Nothing leaves. The site files its account up to the best round."""

    work: ClassVar[str] = "provenance"
    stands_alone: ClassVar[bool] = True
    layout: Layout
    divisors: list[float]
    change: Array  # of the weights, by all the sites
    sites: int

    def run(self, site: Site) -> Nothing:
        added = _total(site, self.layout, self.divisors)
        credited = added.copy()
        for _, place, _ in self.layout.places():
            if length := float((way := self.change[place]) @ way):
                credited[place] -= (float(added[place] @ way) / length - 1 / self.sites) * way
        OwnAccount(added=added, credited=credited).save(site.records, site.run)
        return Nothing()


def _total(site: Site, layout: Layout, divisors: list[float]) -> np.ndarray:
    running = site.state.recall(Running)
    return running.earlier + running.latest / divisors[running.round] if running else np.zeros(layout.size, np.float32)
