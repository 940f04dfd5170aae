"""Pooled figures that take several sums over the same examples: finer histograms, and the variances by patient."""

import asyncio
from typing import NamedTuple

from fedcore.analyses.evaluation.small_classes import Inclusion, secure
from fedcore.analyses.evaluation.tasks import CountScores, Evaluate, ModelTask, SumInfluences
from fedcore.problems.design_effects import Influences, Products
from fedcore.problems.ranking import MAX_SPLITS, Ranking
from fedcore.problems.regression import Errors
from fedcore.problems.scores import Scores
from fedcore.problems.segmentation import MaskScores
from fedcore.protocol.federation import Federation, WaitFor
from fedcore.protocol.tasks import R


class Pooled(NamedTuple):
    """The first sum over some examples, and the sites in it.

    Each later sum must be over the same sites, or the difference of the two would be one site's reply.
    """

    fed: Federation  # the sites that are in it
    key: str
    test: Evaluate
    scores: Scores | Errors | MaskScores
    inclusion: Inclusion

    async def ranking(self) -> Ranking:
        """Splits the histograms' bins until AUROC and average precision are exact enough, or a site is lost."""
        assert isinstance(self.scores, Scores)
        ranking, classes = self.scores.ranking(), self.scores.classes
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
        """The sums from which the design effects follow, or None if a site is lost."""
        assert isinstance(self.scores, Scores)
        influences = await asyncio.to_thread(Influences.of, self.scores.tally, ranking)
        return await self.fed.sum_of_all(f"{self.key}.variances", SumInfluences(test=self.test, influences=influences))


async def pool(fed: Federation, key: str, test: Evaluate, inclusion: Inclusion, wait_for: WaitFor = "quorum") -> Pooled:
    """The first sum of the sites' scores."""
    scores, fed, has_small = await sum_with_small_classes(fed, f"{key}.pooled", test, inclusion, wait_for)
    if has_small:
        return Pooled(fed, key, test.with_small(inclusion.classes), scores, inclusion)
    return Pooled(fed, key, test, scores, inclusion.given_up() if inclusion.classes else inclusion)


async def sum_with_small_classes(
    fed: Federation, key: str, task: ModelTask[R], inclusion: Inclusion, wait_for: WaitFor
) -> tuple[R, Federation, bool]:
    """The sum, the sites that are in it, and whether it counts the small classes, which needs all sites to reply."""
    if inclusion.classes and (masked := secure(fed)) and set(inclusion.sites) <= set(fed.sites):
        if total := await masked.sum_of_all(key, task.with_small(inclusion.classes)):
            return total, masked, True
        key = f"{key}.rest"
    rest = await fed.sum(key, task, wait_for)
    return rest, fed.among((await fed.participation(key)).counted), False
