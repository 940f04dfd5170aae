"""Attributes scores on the sites' private examples to the sites that taught them.

The sites send gradients, and never see each other's contributions. The hub multiplies the gradients by the
contributions. Under secure aggregation it has none, so each site keeps its own and answers a gradient with one number.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np

from fedcore.analyses.provenance.rankings import Ranking
from fedcore.analyses.provenance.tasks import Differentiate, ScoreGradients
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Answers, Contributions, OwnContribution, Query
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Queries, Task, task

# As many dot products as a model has weights would reveal a site's summed updates. So at a site that has not consented
# to single updates, a query about a model smaller than this is charged several times.
MIN_WEIGHTS = 10_000
MAX_IN_A_REPLY = 2**26  # numbers
MAX_ASKED = 32  # sites
D = TypeVar("D", bound=Differentiate)


class ContributionScores(Value):
    scores: Array


@task("WeighAccount")
class WeighAccount(Task[ContributionScores]):
    """Only each gradient's dot product with the site's summed updates leaves. Enough of them would reveal that sum."""

    work: ClassVar[str] = "provenance"
    allow_unmasked: ClassVar[bool] = True
    of_run: str
    gradients: Array  # (queries, layout.size)
    is_credited: bool

    def run(self, site: Site) -> ContributionScores:
        return ContributionScores(
            scores=OwnContribution.load(site.records, self.of_run).scores(self.gradients, self.is_credited)
        )

    def zero(self) -> ContributionScores:
        return ContributionScores(scores=np.zeros(len(self.gradients)))

    def run_asked_about(self) -> str:
        return self.of_run

    def cost(self, site: Site) -> Queries:
        times = 1 if "updates" in site.consents else math.ceil(MIN_WEIGHTS / max(1, self.gradients.shape[-1]))
        return Queries(run=self.of_run, count=times * len(self.gradients))


async def query_sites(fed: Federation, key: str, query: Query, is_credited: bool) -> Answers:
    """Asks the sites to score some gradients. One that is away, or out of queries, does not stop the others."""
    task = WeighAccount(of_run=query.run, gradients=query.gradients, is_credited=is_credited)
    asked = fed.among(query.sites)
    replies, participation = await asked.collect(key, task, "those present"), await asked.participation(key)
    return Answers(
        scores={site: own.scores for site, own in replies.items()},
        reasons=participation.missing | participation.rejected,
    )


async def answers_to(fed: Federation, query: Query) -> Answers:
    """Answers a query as a run of its own. Sites whose owners must approve it are asked again once they decide."""
    first = await query_sites(fed, "query", query, is_credited=True)
    if not (late := await fed.among(first.reasons).awaiting_approval("approvals")):
        return first
    second = await query_sites(fed, "query-again", query.model_copy(update={"sites": late}), is_credited=True)
    reasons = {site: why for site, why in first.reasons.items() if site not in late}
    return Answers(scores=first.scores | second.scores, reasons=reasons | second.reasons)


class Attributed(Value):
    """Each site's attribution for each score, summed over examples."""

    scores: Array  # (scores, sites)
    examples: Array  # (scores,)


@dataclass(frozen=True)
class Attributor:
    """Collects gradients from the consenting sites, and attributes them to every site's contribution."""

    model: Classifier
    contributions: Contributions
    sample_size: int
    kept_at: list[str] | None  # under secure aggregation, the sites that keep their own contributions
    consenting: list[str]  # the sites that may be asked for gradients
    all_consent: bool
    unanswered: dict[str, str] = field(default_factory=dict)  # those that did not answer a query, with the reason

    @property
    def is_complete(self) -> bool:
        """Whether the rankings so far rest on every site's examples, and include every site."""
        return self.all_consent and not self.unanswered

    @property
    def at_once(self) -> int:
        """How many scores one task may ask for."""
        return max(1, MAX_IN_A_REPLY // self.contributions.layout.size // (2 if self.kept_at else 1))

    def task(self, kind: type[D], **what: Any) -> D:
        first, layout = self.contributions.weights, self.contributions.layout
        return kind(model=self.model, first=first, layout=layout, sample_size=self.sample_size, **what)

    async def means(
        self, fed: Federation, key: str, holdings: Mapping[str, int], task: Differentiate
    ) -> list[np.ndarray | None]:
        """For each score, the sites' mean attributions per example, or None if no site sent a gradient for it.

        It asks the consenting sites with the largest `holdings` of such examples, or all of them if those are hidden.
        """
        holders = sorted((site for site in self.consenting if holdings.get(site)), key=lambda s: (-holdings[s], s))
        asked = fed.among(set(fed.sites) & set(self.consenting) if fed.protection.is_strict else holders[:MAX_ASKED])
        if not (asked.can_mask if fed.protection.is_strict else asked.sites):
            return [None] * task.scores
        if self.kept_at or asked.masks(task):
            summed = await asked.sum(key, task)
            scores, examples = await self._of_the_sum(fed, key, summed), summed.examples
        else:
            total = await asked.combine(key, task, Attributed, partial(self._of_each_reply, task))
            scores, examples = total.scores / total.examples.clip(min=1)[:, None], total.examples
        return [own if count else None for own, count in zip(scores, examples, strict=True)]

    def ranked(self, scores: np.ndarray | None) -> Ranking:
        if scores is None:
            return Ranking(sites=[])
        sites = self.kept_at or self.contributions.sites
        known = [index for index, site in enumerate(sites) if site not in self.unanswered]
        ranking = Ranking.of([sites[index] for index in known], scores[known])
        return ranking.model_copy(update={"is_partial": bool(self.unanswered)})

    async def _of_the_sum(self, fed: Federation, key: str, summed: ScoreGradients) -> np.ndarray:
        means = summed.gradients / summed.examples.clip(min=1)[:, None].astype(np.float32)
        if not self.kept_at:
            return (await asyncio.to_thread(np.matmul, means, self.contributions.by_site.T)).astype(float)
        query = Query(run=fed.run_id, sites=self.kept_at, gradients=means)
        answers = await query_sites(fed, f"{key}-weighed", query, is_credited=False)
        self.unanswered.update(answers.reasons)
        return np.transpose([answers.scores.get(site, np.zeros(len(means))) for site in self.kept_at])

    async def _of_each_reply(
        self, task: Differentiate, replies: AsyncIterator[tuple[str, ScoreGradients]]
    ) -> Attributed:
        by_site = self.contributions.by_site
        scores, examples = np.zeros((task.scores, len(by_site))), np.zeros(task.scores, np.int64)
        async for _, summed in replies:
            scores += await asyncio.to_thread(np.matmul, summed.gradients, by_site.T)
            examples += summed.examples
        return Attributed(scores=scores, examples=examples)
