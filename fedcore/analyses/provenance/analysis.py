"""Provenance and unlearning as parts of a run."""

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.evaluation.workflow import evaluate_splits
from fedcore.analyses.provenance import section, undo_section
from fedcore.analyses.provenance.unlearning import (
    UnlearningResult,
    as_first_made,
    measure_cues,
    merged_contributions,
    unlearn_site,
)
from fedcore.analyses.provenance.workflow import Provenance, allowing_for_cameras, trace_run
from fedcore.analyses.training.workflow import Trained
from fedcore.protocol.federation import Federation


class ProvenanceAnalysis(Analysis):
    """Traces the trained model's mistakes, concepts and shortcuts to the sites whose updates taught them."""

    report_sections = (section.SECTION,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.spec.provenance)

    async def run_in_context(self, fed: Federation, context: RunContext) -> Provenance | None:
        if not ((trained := context.get(Trained)) and (tracked := trained.contributions)):
            return None
        if not trained.outcome.best_round:  # the starting model was kept, and no site has a part in that
            return None
        if context.undoing and not context.undoing.retrains:
            tracked = tracked._replace(whole_run=merged_contributions(context.undoing, tracked.whole_run))
        found = await trace_run(fed.within("provenance"), context, tracked)
        if (confounding := context.get(Confounding)) and not context.spec.label_errors:
            return allowing_for_cameras(found, confounding.comparison.contrast, context.model.card.has_one_class)
        return found


class UnlearningAnalysis(Analysis):
    """Subtracts one site's updates from the starting model, and tests it before and after. Training then repairs it."""

    report_sections = (undo_section.SECTION,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.undoing)

    async def before_training(self, fed: Federation, context: RunContext) -> None:
        undoing, model = context.undoing, context.model
        assert undoing
        # The model keeps its classes, even one that only the removed site had.
        context.census = context.census.model_copy(update={"classes": model.card.classes})
        fed = fed.among(context.census.sites_with_any("test"))
        fed.announce(f"Taking {undoing.site} out of the model")
        context.model = unlearn_site(model, undoing)
        before = await evaluate_splits(fed, "before", model, census=context.census)
        subtracted = await evaluate_splits(fed, "subtracted", context.model, census=context.census)
        is_older = bool(undoing.spent and undoing.splits and undoing.splits.by_hash_alone)
        tests = {"before": before, "subtracted": subtracted, "hid_single_examples": is_older}
        context.add(UnlearningResult(run=undoing.run, site=undoing.site, retrained=undoing.retrains, **tests))
        if undoing.retrains:
            context.model = as_first_made(model, undoing)

    async def run_in_context(self, fed: Federation, context: RunContext) -> UnlearningResult:
        cues = await measure_cues(fed.within("undone"), context)
        return context.require(UnlearningResult).model_copy(update={"cues": cues})
