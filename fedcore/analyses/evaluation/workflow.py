"""Tests the run's model at the training sites, again with their personalised layers, and at the held-out sites."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from pydantic import Field

from fedcore.analyses.census.groups import Grouping
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.evaluation.error_figures import ErrorSummary
from fedcore.analyses.evaluation.fitting import Fitted
from fedcore.analyses.evaluation.groups import ByGroup, GroupCounts, evaluate_groups
from fedcore.analyses.evaluation.metrics import (
    Metrics,
    ScoreSummary,
    Summary,
    are_correlated,
    metrics_of,
    metrics_of_errors,
    metrics_of_masks,
)
from fedcore.analyses.evaluation.pooling import Pooled, pool
from fedcore.analyses.evaluation.small_classes import Inclusion, include_small_classes, secure
from fedcore.analyses.evaluation.tasks import Evaluate, SummariseScores
from fedcore.core.values import Value
from fedcore.data.manifest import SPLITS, Split
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.problems.ranking import TOLERANCE
from fedcore.problems.regression import Errors
from fedcore.problems.segmentation import MaskScores
from fedcore.problems.value_scale import STANDARD
from fedcore.protocol.federation import Federation

OWN_CLASSES_WITHHELD = "The site's policy keeps its classes with few patients out of its own figures."


class EvaluationResult(Metrics):
    """The pooled metrics of one test, with those by site and by group."""

    by_site: dict[str, Metrics] | None  # None under secure aggregation
    hidden_sites: list[str] = Field(default_factory=list)  # whose figures would give away a small group
    by_group: ByGroup | None = None


class Evaluation(Value):
    """The results of testing the shared model, the personalised ones, and the shared one at held-out sites."""

    test: EvaluationResult | None
    personalised: EvaluationResult | None
    external: EvaluationResult | None
    fitted: Fitted | None = None
    groups: GroupCounts | None = None


async def evaluate(
    fed: Federation,
    census: Census,
    model: Classifier,
    personal_at: dict[str, str],
    groupings: Sequence[Grouping] = (),
    is_read_again: bool = False,
) -> Evaluation:
    """Runs the tests of an `Evaluation`.

    `is_read_again` says that a later analysis may give figures of this model on the test examples.
    """
    fed.announce("Testing")

    async def tested(sites: Federation, key: str, splits: Sequence[Split] = ("test",)) -> EvaluationResult | None:
        return await evaluate_splits(sites, key, model, splits, census, groupings, is_read_again)

    test = await tested(testers := fed.among(census.sites_with_any("test")), "test")
    personalised = await tested(testers.recalling(personal_at), "personalised") if personal_at else None
    external = await tested(fed.among(census.held_out), "external", SPLITS)
    return Evaluation(test=test, personalised=personalised, external=external)


async def evaluate_splits(
    fed: Federation,
    key: str,
    model: Classifier,
    splits: Sequence[Split] = ("test",),
    census: Census | None = None,
    groupings: Sequence[Grouping] = (),
    is_read_again: bool = True,
) -> EvaluationResult | None:
    """Pooled metrics of the splits, and each site's where protection allows it. None if there are no examples.

    Withheld classes and groups count only with the `census`.
    """
    if not fed.sites:
        return None
    test, inclusion = Evaluate(model=model, splits=list(splits)), Inclusion(fed.sites)
    if census:
        inclusion = await include_small_classes(fed, f"{key}.patients", census, test, is_read_again)
    pooled = await pool(fed.among(inclusion.sites), key, test, inclusion)
    if not pooled.scores.tally.examples:
        return None
    result = await _pooled_result(pooled, census, list(groupings))
    if fed.protection.is_strict:
        return result
    inclusion = pooled.inclusion
    # A group can coincide with a site, and its figures less the site's own would then be the withheld examples'.
    hidden = {*inclusion.hidden, *(inclusion.withholding if inclusion.classes and result.by_group else ())}
    result = result.model_copy(update={"hidden_sites": sorted(hidden)})
    if not (shown := fed.among(set(pooled.fed.sites) - hidden)).sites:
        return result

    async def combine(replies: AsyncIterator[tuple[str, Summary]]) -> EvaluationResult:
        by_site = {}
        async for site, summary in replies:
            if summary.tally.examples:
                own = await asyncio.to_thread(_own_metrics, summary, model.card)
                by_site[site] = own.leaving_out(OWN_CLASSES_WITHHELD if site in inclusion.withholding else None)
        return result.model_copy(update={"by_site": by_site})

    task = SummariseScores(test=test, has_reliability=not pooled.fed.masks(test))
    return await shown.combine(key, task, EvaluationResult, combine)


def _own_metrics(summary: Summary, card: ModelConfig) -> Metrics:
    if isinstance(summary, MaskScores):
        return metrics_of_masks(summary, card.reads_volumes)
    if isinstance(summary, ErrorSummary):
        return metrics_of_errors(summary, card.value_scale or STANDARD, card.rule)
    return metrics_of(summary, card.positive)


async def _pooled_result(pooled: Pooled, census: Census | None, groupings: list[Grouping]) -> EvaluationResult:
    (metrics, doubts), by_group = await _pooled_metrics(pooled), None
    if census and groupings:
        if not (by_group := await evaluate_groups(pooled, census, groupings)):
            doubts.append("There are no figures by group, as a site left before it gave its own.")
        elif not secure(pooled.fed) and any(census.sites[site].least_group > 1 for site in pooled.fed.sites):
            doubts.append(
                "A group's figures leave out any site at which it has too few patients for the site's policy."
            )
    parts = dict(metrics.leaving_out(pooled.inclusion.left_out)) | {"doubts": doubts}
    return EvaluationResult(**parts, by_site=None, by_group=by_group)


async def _pooled_metrics(pooled: Pooled) -> tuple[Metrics, list[str]]:
    """The metrics, and the doubts about them."""
    card, total, doubts, products = pooled.test.model.card, pooled.scores, [], None
    if isinstance(total, MaskScores):
        return metrics_of_masks(total, card.reads_volumes), []
    if isinstance(total, Errors):
        return metrics_of_errors(ErrorSummary.of(total), card.value_scale or STANDARD, card.rule, total.grid), []
    ranking = await pooled.ranking()
    if (error := ranking.largest_error(total.classes)) > TOLERANCE:
        doubts.append(f"AUROC and average precision may be off by {error:.3f}, as the scores could not be recounted.")
    if are_correlated(total) and not (products := await pooled.products(ranking)):
        doubts.append("The intervals of F1 and AUROC may be too narrow, as a site left before it gave its variances.")
    summary = await asyncio.to_thread(ScoreSummary.of, total, ranking, products)
    return await asyncio.to_thread(metrics_of, summary, card.positive, ranking), doubts
