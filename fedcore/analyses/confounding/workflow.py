"""The check for site confounding at the hub: two sums over the sites that train or test."""

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.confounding.tasks import CompareWithSites, DescribeCaseMix
from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.evaluation.tasks import Evaluate
from fedcore.data.manifest import SPLITS, Split
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import Spec


async def check_confounding(fed: Federation, census: Census, model: Classifier, spec: Spec) -> Confounding | None:
    """Runs the two sums. It gives None if there is only one site."""
    fed = fed.among(census.sites_with("train", "test"))
    if fed.protection.is_strict and not fed.can_mask:  # the run was checked only for a secure sum of its testers
        fed = fed.among(census.sites_with_any("test"))
    if len(fed.sites) < 2:
        return None
    fed.announce("Checking whether the site gives away the label")
    described: list[Split] = ["val", "test"] if spec.privacy.noise_multiplier else list(SPLITS)
    mix = await fed.sum("confounding.mix", DescribeCaseMix(card=model.card, described=described))
    sites, test = (await fed.participation("confounding.mix")).counted, Evaluate(model=model, splits=["test"])
    compare = CompareWithSites(
        card=model.card, described=described, test=test, shares=mix.classes.shares, means=mix.looks.means
    )
    comparison = await fed.sum("confounding.comparison", compare)
    return Confounding(sites=sites, described=described, mix=mix, comparison=comparison)
