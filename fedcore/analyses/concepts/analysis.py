"""Concept discovery and TCAV as a part of a run."""

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.concepts.findings import Findings
from fedcore.analyses.concepts.planning import Plan, prepare
from fedcore.analyses.concepts.section import CATALOGUE, SECTION
from fedcore.analyses.concepts.workflow import discover
from fedcore.analyses.training.workflow import Trained
from fedcore.protocol.federation import Federation


class ConceptsAnalysis(Analysis):
    report_sections = (SECTION, CATALOGUE)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.spec.concepts)

    async def before_training(self, fed: Federation, context: RunContext) -> None:
        assert context.spec.concepts
        context.add(await prepare(fed.within("concepts"), context.model, context.spec.concepts, context.dictionary))

    async def run_in_context(self, fed: Federation, context: RunContext) -> Findings:
        plan, trained = context.require(Plan), context.get(Trained)
        checkpoints = trained.kept if trained else {}
        findings, context.census = await discover(
            fed.within("concepts"), context.census, context.model, plan, context.spec, checkpoints
        )
        return findings
