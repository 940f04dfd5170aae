"""Collects each site's own validation metrics after a round's pooled ones, for the curves by site."""

from typing import Annotated, ClassVar

from fedcore.analyses.evaluation.tasks import OwnValidation, Validate
from fedcore.core.values import IfSet
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation, WaitFor
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Task, task

MAX_BYTES = 1000
NOT_NOTED = 0  # in place of the round, from a site that has lost its note or has since noted a later round


@task("SendOwnValidation")
class SendOwnValidation(Task[OwnValidation]):
    """The loss and leading figures that the site noted during validation leave."""

    work: ClassVar[str] = "evaluate"
    round: int
    model: Annotated[Classifier | None, IfSet] = None  # to validate again, for a site that has no note of the round
    has_fixed_features: Annotated[bool, IfSet] = False

    def run(self, site: Site) -> OwnValidation:
        if self.model:
            Validate(model=self.model, has_fixed_features=self.has_fixed_features, noted_round=self.round).run(site)
        noted = site.state.noted(OwnValidation)
        return noted if noted and noted.round == self.round else OwnValidation(round=NOT_NOTED)

    def most_bytes(self) -> int:
        return MAX_BYTES


async def validation_by_site(
    fed: Federation, number: int, model: Classifier, has_fixed_features: bool, wait_for: WaitFor
) -> dict[str, dict[str, float]]:
    """The model is sent only to the sites that have no note of this round, as after a wipe or a restored hub."""
    sent = await fed.collect("val-by-site", SendOwnValidation(round=number), wait_for)
    if lacking := [site for site, own in sent.items() if own.round == NOT_NOTED]:
        again = SendOwnValidation(round=number, model=model, has_fixed_features=has_fixed_features)
        sent |= await fed.among(lacking).collect("val-by-site-lost", again, wait_for)
    return {site: own.finite() for site, own in sent.items() if own.metrics}
