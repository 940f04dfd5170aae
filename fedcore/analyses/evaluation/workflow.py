"""Tests the run's model at the training sites, again with their personalised layers, and at the held-out sites."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.evaluation.intervals import Metrics, ScoreSummary, metrics_of
from fedcore.analyses.evaluation.tasks import Evaluate, SummariseScores
from fedcore.core.values import Value
from fedcore.data.manifest import SPLITS, Split
from fedcore.models.classifier import Classifier
from fedcore.problems.multiclass import Scores
from fedcore.protocol.federation import Federation
from fedcore.protocol.sums import Sum


class EvaluationResult(Metrics):
    by_site: dict[str, Metrics] | None  # None under secure aggregation


class Evaluation(Value):
    test: EvaluationResult | None
    personalised: EvaluationResult | None
    external: EvaluationResult | None


async def evaluate(fed: Federation, census: Census, model: Classifier, personal_at: dict[str, str]) -> Evaluation:
    fed.announce("Testing")
    testers = fed.among(census.sites_with("test"))
    test = await evaluate_splits(testers, "test", model)
    personalised = await evaluate_splits(testers.recalling(personal_at), "personalised", model) if personal_at else None
    external = await evaluate_splits(fed.among(census.held_out), "external", model, SPLITS)
    return Evaluation(test=test, personalised=personalised, external=external)


async def evaluate_splits(
    fed: Federation, key: str, model: Classifier, splits: Sequence[Split] = ("test",)
) -> EvaluationResult | None:
    """Pooled metrics of the splits, and each site's where protection allows it. None if there are no examples."""
    if not fed.sites:
        return None
    task, pooled = Evaluate(model=model, splits=list(splits)), None
    if fed.protection.is_strict:
        return await _result(await fed.sum(key, task), None)
    if fed.masks(task):  # the histograms are needed only as a total
        pooled = await fed.sum(f"{key}.pooled", task)
        fed = fed.among((await fed.attendance(f"{key}.pooled")).counted)

    async def combine(replies: AsyncIterator[tuple[str, Scores | ScoreSummary]]) -> EvaluationResult | None:
        running, by_site = Sum(task.zero()), {}
        async for site, scores in replies:
            if scores.tally.confusion.any():
                by_site[site] = await asyncio.to_thread(metrics_of, scores)
                if isinstance(scores, Scores):
                    running.add(scores)
        return await _result(pooled or running.total(), by_site)

    asked = SummariseScores(test=task) if pooled else task
    return await fed.combine(key, asked, EvaluationResult | None, combine)  # type: ignore[arg-type]


async def _result(total: Scores, by_site: dict[str, Metrics] | None) -> EvaluationResult | None:
    if not total.tally.confusion.any():
        return None
    return EvaluationResult(**dict(await asyncio.to_thread(metrics_of, total)), by_site=by_site)
