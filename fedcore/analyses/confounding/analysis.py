"""The check for site confounding as a part of every run that has a test."""

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.confounding.section import SECTION
from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.confounding.workflow import check_confounding
from fedcore.analyses.evaluation.workflow import Evaluation
from fedcore.protocol.federation import Federation


class ConfoundingAnalysis(Analysis):
    run_stage = "evaluation"
    report_sections = (SECTION,)

    async def run_in_context(self, fed: Federation, context: RunContext) -> Confounding | None:
        if not context.require(Evaluation).test:
            return None
        return await check_confounding(fed, context.census, context.model, context.spec)
