"""Pooled figures that take several sums over the same examples: finer histograms, and the variances by patient."""

import asyncio
from typing import NamedTuple

from fedcore.analyses.evaluation.small_classes import Inclusion, secure
from fedcore.analyses.evaluation.tasks import CountScores, Evaluate, SumInfluences
from fedcore.problems.design_effects import Influences, Products
from fedcore.problems.multiclass import Scores
from fedcore.problems.ranking import MAX_SPLITS, Ranking
from fedcore.protocol.federation import Federation


class Pooled(NamedTuple):
    """The first sum over some examples. Each later one needs the same sites, or the two would differ by a site."""

    fed: Federation  # the sites that are in it
    key: str
    test: Evaluate
    scores: Scores
    inclusion: Inclusion

    async def ranking(self) -> Ranking:
        """Splits the histograms' bins until AUROC and average precision are exact enough, or a site is lost."""
        ranking, classes = self.scores.ranking(), len(self.scores.tally.confusion)
        for passes in range(MAX_SPLITS):
            if not len((bins := await asyncio.to_thread(ranking.to_split, classes, passes)).lows):
                break
            task = CountScores(test=self.test, lows=bins.lows, highs=bins.highs)
            total = await self.fed.sum_of_all(f"{self.key}.ranks-{passes + 1}", task)
            if not (finer := total and ranking.refined(bins, total.counts)):
                break
            ranking = finer
        return ranking

    async def products(self, ranking: Ranking) -> Products | None:
        influences = await asyncio.to_thread(Influences.of, self.scores.tally.confusion, ranking)
        return await self.fed.sum_of_all(f"{self.key}.variances", SumInfluences(test=self.test, influences=influences))


async def pool(fed: Federation, key: str, test: Evaluate, inclusion: Inclusion) -> Pooled:
    """Sums the sites' scores, with the small classes if every site that they were counted at is still there."""
    step = f"{key}.pooled"
    if inclusion.classes and (masked := secure(fed.among(inclusion.sites))):
        whole = test.model_copy(update={"small_classes": list(inclusion.classes)})
        if scores := await masked.sum_of_all(step, whole):
            return Pooled(masked, key, whole, scores, inclusion)
        step, inclusion = f"{key}.rest", inclusion.given_up()
    scores = await fed.sum(step, test)
    return Pooled(fed.among((await fed.attendance(step)).counted), key, test, scores, inclusion)
