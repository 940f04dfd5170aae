"""The search for shortcuts, and their repair, as parts of a run."""

from dataclasses import replace

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.patches import Sampling
from fedcore.analyses.shortcuts import repair_section, section
from fedcore.analyses.shortcuts.erasure import LastLayer, SumScatter, erased, last_layer
from fedcore.analyses.shortcuts.repair import Before, Repair, flips_of_each, measure_before
from fedcore.analyses.shortcuts.workflow import Search, search, searchers
from fedcore.analyses.training.workflow import Trained
from fedcore.data.regions import Region
from fedcore.protocol.federation import Federation


class ShortcutsAnalysis(Analysis):
    report_sections = (section.SECTION,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.spec.shortcuts)

    async def run_in_context(self, fed: Federation, context: RunContext) -> Search:
        return await search(fed.within("shortcuts"), context)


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


class ErasureAnalysis(Analysis):
    """Follows a repair's training, and erases its regions from what the last layer reads."""

    run_stage = "training"

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(_regions_to_erase(context))

    async def before_training(self, fed: Federation, context: RunContext) -> None:
        context.add(await fed.compute_with_torch("last-layer", LastLayer, last_layer, context.model))

    async def run_in_context(self, fed: Federation, context: RunContext) -> Trained:
        model, layer, trained = context.model, context.require(LastLayer).name, context.require(Trained)
        fed.announce("Erasing the regions from the model's features")
        regions, sampling = _regions_to_erase(context), Sampling.of(context.spec)
        task = SumScatter(card=model.card, sampling=sampling, model=model, layer=layer, regions=regions)
        trainers = fed.among(set(searchers(fed, context).sites) & set(context.census.sites_with("train")))
        scatter = await trainers.sum("erasure", task)
        context.model = await fed.compute("erased", type(model), lambda: erased(model, layer, scatter))
        if tracked := trained.contributions:  # the change is no site's, so provenance counts it as a part of the start
            whole, layout = tracked.whole_run, tracked.whole_run.layout
            start = whole.weights + layout.vector(context.model.weights) - layout.vector(model.weights)
            tracked = tracked._replace(whole_run=whole.model_copy(update={"weights": start}))
        return replace(trained, best=context.model, contributions=tracked)


def _regions_to_erase(context: RunContext) -> list[Region]:
    cues = context.repairing.shortcuts.values() if context.repairing else ()
    return [cue for cue in cues if isinstance(cue, Region)]
