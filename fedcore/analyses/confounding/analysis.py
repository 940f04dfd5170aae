"""The check for site confounding as a part of every run that has two sites or more."""

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.confounding.section import SECTION
from fedcore.analyses.confounding.tasks import CompareWithSites, DescribeCaseMix
from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.evaluation.tasks import Evaluate
from fedcore.analyses.evaluation.workflow import Evaluation
from fedcore.data.manifest import SPLITS, Split
from fedcore.protocol.federation import Federation


class ConfoundingAnalysis(Analysis):
    run_stage = "evaluation"
    report_sections = (SECTION,)

    async def run_in_context(self, fed: Federation, context: RunContext) -> Confounding | None:
        census, card = context.census, context.model.card
        fed = fed.among(census.sites_with("train", "test"))
        if fed.protection.is_strict and not fed.can_mask:  # the run was checked only for a secure sum of its testers
            fed = fed.among(census.sites_with_any("test"))
        if len(fed.sites) < 2 or not context.require(Evaluation).test:
            return None
        fed.announce("Checking whether the site gives away the label")
        described: list[Split] = ["val", "test"] if context.spec.privacy.noise_multiplier else list(SPLITS)
        mix = await fed.sum("confounding.mix", DescribeCaseMix(card=card, described=described))
        test = Evaluate(model=context.model, splits=["test"])
        compare = CompareWithSites(
            card=card, described=described, test=test, shares=mix.classes.shares, means=mix.looks.means
        )
        return Confounding(classes=mix.classes, comparison=await fed.sum("confounding.comparison", compare))
