"""The hub's side of the search for label errors. It takes four rounds, and needs no trained model."""

import numpy as np

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.label_errors.margins import MIN_PATIENTS
from fedcore.analyses.label_errors.result import LabelErrors
from fedcore.analyses.label_errors.ridge import Ridge
from fedcore.analyses.label_errors.section import SECTION
from fedcore.analyses.label_errors.tasks import ListDoubts, Reading, SumClassScores, SumMoments, TryPenalties
from fedcore.protocol.federation import Federation


class LabelErrorsAnalysis(Analysis):
    report_sections = (SECTION,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.spec.label_errors)

    async def run_in_context(self, fed: Federation, context: RunContext) -> LabelErrors:
        allowing = [site for site, own in context.census.sites.items() if not own.declines("labels")]
        return await find_label_errors(
            fed.within("labels").among(allowing), Reading.of(context.spec, context.model.card)
        )


async def find_label_errors(fed: Federation, reading: Reading) -> LabelErrors:
    fed.announce("Checking the labels")
    total = await fed.sum("moments", SumMoments(reading=reading)) if fed.sites else None
    if total is None or np.count_nonzero(total.counts >= MIN_PATIENTS) < 2:
        return LabelErrors(splits=reading.splits)
    fed = fed.among(await fed.staged_in("moments"))  # leave-one-out scores need the site to be in the total
    ridge = Ridge.best_by(total, (await fed.sum("penalties", TryPenalties(reading=reading, total=total))).losses)
    scores = await fed.sum("scores", SumClassScores(reading=reading, ridge=ridge))
    counts, by_site = await fed.itemise("doubts", ListDoubts(reading=reading, ridge=ridge, scores=scores))
    return await fed.compute("suspects", LabelErrors, lambda: LabelErrors.of(reading.splits, counts, by_site))
