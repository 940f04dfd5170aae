"""Provenance under secure aggregation. Each site has its own account, and answers a gradient with one number."""

import math
from typing import ClassVar

import numpy as np

from fedcore.federation.site import Site
from fedcore.federation.steps import Federation
from fedcore.federation.tasks import Queries, Task, task
from fedcore.models.accounts import Answers, OwnAccount, Query
from fedcore.values import Array, Value

# As many answers as a model has weights would give a site's summed updates away. So at a site that has not consented
# to single updates, a query about a smaller model than this counts several times.
MIN_WEIGHTS = 10_000


class Weighed(Value):
    scores: Array


@task("WeighAccount")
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

    def run_asked_about(self) -> str:
        return self.of_run

    def cost(self, site: Site) -> Queries:
        times = 1 if "updates" in site.consents else math.ceil(MIN_WEIGHTS / max(1, self.gradients.shape[-1]))
        return Queries(run=self.of_run, count=times * len(self.gradients))


async def put_to_the_sites(fed: Federation, key: str, query: Query, is_credited: bool) -> Answers:
    """A site that is away, or that has had enough queries, does not stop the others."""
    task = WeighAccount(of_run=query.run, gradients=query.gradients, is_credited=is_credited)
    asked = fed.among(query.sites)
    weighed, heard = await asked.collect(key, task, "those present"), await asked.attendance(key)
    return Answers(scores={site: own.scores for site, own in weighed.items()}, reasons=heard.missing | heard.rejected)


async def answers_to(fed: Federation, query: Query) -> Answers:
    """A query as a run of its own. Sites whose owners must approve it are asked again once they have decided."""
    first = await put_to_the_sites(fed, "query", query, is_credited=True)
    if not (late := await fed.among(first.reasons).awaiting_approval("approvals")):
        return first
    second = await put_to_the_sites(fed, "query-again", query.model_copy(update={"sites": late}), is_credited=True)
    reasons = {site: why for site, why in first.reasons.items() if site not in late}
    return Answers(scores=first.scores | second.scores, reasons=reasons | second.reasons)
