"""Collects each site's own validation metrics after a round's pooled ones, for the curves by site."""

from typing import ClassVar

from fedcore.analyses.evaluation.tasks import OwnValidation
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Task, task

MAX_BYTES = 1000


@task("SendOwnValidation")
class SendOwnValidation(Task[OwnValidation]):
    """The loss and leading figures that the site noted during validation leave. The model is not run again."""

    work: ClassVar[str] = "evaluate"
    round: int

    def run(self, site: Site) -> OwnValidation:
        noted = site.state.noted(OwnValidation)
        return noted if noted and noted.round == self.round else OwnValidation(round=self.round)

    def most_bytes(self) -> int:
        return MAX_BYTES


async def validation_by_site(fed: Federation, number: int) -> dict[str, dict[str, float]]:
    sent = await fed.collect("val-by-site", SendOwnValidation(round=number), "those present")
    return {site: own.finite() for site, own in sent.items() if own.metrics}
