"""Provenance under secure aggregation. Each site has its own account, and answers a gradient with one number."""

from typing import ClassVar

import numpy as np

from fedcore.federation.site import Site
from fedcore.federation.steps import Federation
from fedcore.federation.tasks import Queries, Task, task
from fedcore.models.accounts import Answers, OwnAccount, Query
from fedcore.values import Array, Value


class Weighed(Value):
    scores: Array


@task
class WeighAccount(Task[Weighed]):
    """For each gradient, its product with the site's summed updates leaves. Enough of them would give those away."""

    work: ClassVar[str] = "provenance"
    stands_alone: ClassVar[bool] = True
    of_run: str
    gradients: Array  # (queries, layout.size)
    is_credited: bool

    def run(self, site: Site) -> Weighed:
        return Weighed(scores=OwnAccount.load(site.records, self.of_run).scores(self.gradients, self.is_credited))

    def zero(self) -> Weighed:
        return Weighed(scores=np.zeros(len(self.gradients)))

    def cost(self, site: Site) -> Queries:
        return Queries(run=self.of_run, count=len(self.gradients))


async def put_to_the_sites(fed: Federation, key: str, query: Query, is_credited: bool) -> Answers:
    """A site that is away, or that has had enough queries, does not stop the others."""
    task = WeighAccount(of_run=query.run, gradients=query.gradients, is_credited=is_credited)
    asked = fed.among(query.sites)
    weighed, heard = await asked.collect(key, task, "those present"), await asked.attendance(key)
    return Answers(scores={site: own.scores for site, own in weighed.items()}, reasons=heard.missing | heard.rejected)
