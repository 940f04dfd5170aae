"""Evaluation as a part of a run: sanity checks of the starting model, and the final model's test metrics."""

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.census.workflow import welcome
from fedcore.analyses.evaluation.sanity_checks import check_outputs
from fedcore.analyses.evaluation.section import HEADLINE, SECTION
from fedcore.analyses.evaluation.workflow import Evaluation, evaluate
from fedcore.protocol.federation import Federation


class PersonalLayers(dict[str, str]):
    """For a personalised model, the step in which each site staged its own layers, by site."""


class EvaluationAnalysis(Analysis):
    run_stage = "evaluation"
    report_sections = (HEADLINE, SECTION)

    async def before_training(self, fed: Federation, context: RunContext) -> None:
        will_train = context.spec.train is not None
        if not context.undoing and (context.upload or not will_train):
            await check_outputs(fed, context.model, will_train=will_train)

    async def run_in_context(self, fed: Federation, context: RunContext) -> Evaluation:
        context.census = await welcome(fed, context.census)
        return await evaluate(fed, context.census, context.model, context.get(PersonalLayers) or {})
