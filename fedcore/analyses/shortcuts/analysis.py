"""The search for shortcuts, and their repair, as parts of a run."""

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.shortcuts import repair_section, section
from fedcore.analyses.shortcuts.repair import Before, Repair, flips_of_each, measure_before
from fedcore.analyses.shortcuts.workflow import Search, search
from fedcore.protocol.federation import Federation


class ShortcutsAnalysis(Analysis):
    report_sections = (section.SECTION,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.spec.shortcuts)

    async def run_in_context(self, fed: Federation, context: RunContext) -> Search:
        assert context.spec.shortcuts
        return await search(fed.within("shortcuts"), context.model, context.get(Confounding), context.spec.shortcuts)


class RepairAnalysis(Analysis):
    """It measures the model before anything else changes it, and again once its decision rule has been fitted."""

    report_sections = (repair_section.SECTION,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.repairing)

    async def before_training(self, fed: Federation, context: RunContext) -> None:
        context.census = context.census.model_copy(update={"classes": context.model.card.classes})
        context.add(await measure_before(fed.within("before"), context))

    async def run_in_context(self, fed: Federation, context: RunContext) -> Repair:
        repairing = context.repairing
        assert repairing
        fed.announce("Testing the shortcuts again")
        flips = await flips_of_each(fed.within("after"), context)
        return Repair(run=repairing.run, shortcuts=repairing.shortcuts, before=context.require(Before), flips=flips)
