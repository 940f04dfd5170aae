"""Shares of scores that only the sites can compute. They send gradients, and never see each other's contributions."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcore.federation.steps import Federation
from fedcore.models.accounts import Query
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions
from fedcore.provenance.querying import put_to_the_sites
from fedcore.provenance.shares import Ranking
from fedcore.provenance.tasks import Differentiate, Slopes
from fedcore.values import Array, Value

MOST_IN_A_REPLY = 2**26  # numbers
MOST_ASKED = 32  # sites


class Attributed(Value):
    """Summed over examples."""

    scores: Array  # (scores, sites)
    examples: Array  # (scores,)


@dataclass(frozen=True)
class Attributor:
    model: Classifier
    contributions: Contributions
    sample_size: int
    keepers: list[str] | None = None  # the sites, where each has its own account

    @property
    def at_once(self) -> int:
        """How many scores one task may ask for."""
        return max(1, MOST_IN_A_REPLY // self.contributions.layout.size // (2 if self.keepers else 1))

    async def means(
        self, fed: Federation, key: str, holdings: Mapping[str, int], kind: type[Differentiate], **what: Any
    ) -> np.ndarray:
        """(scores, sites), for the mean example. It asks the sites with the largest `holdings` of such examples."""
        first, layout, by_site = self.contributions.weights, self.contributions.layout, self.contributions.by_site
        task = kind(model=self.model, first=first, layout=layout, sample_size=self.sample_size, **what)
        if self.keepers:
            slopes = await fed.sum(key, task)
            means = slopes.gradients / slopes.examples.clip(min=1)[:, None].astype(np.float32)
            query = Query(run=fed.run_id, sites=self.keepers, gradients=means)
            answered = (await put_to_the_sites(fed, f"{key}-weighed", query, is_credited=False)).scores
            return np.transpose([answered.get(site, np.zeros(task.scores)) for site in self.keepers])

        async def combine(replies: AsyncIterator[tuple[str, Slopes]]) -> Attributed:
            scores, examples = np.zeros((task.scores, len(by_site))), np.zeros(task.scores, np.int64)
            async for _, slopes in replies:
                scores += await asyncio.to_thread(np.matmul, slopes.gradients, by_site.T)
                examples += slopes.examples
            return Attributed(scores=scores, examples=examples)

        asked = sorted((site for site in holdings if holdings[site]), key=lambda site: (-holdings[site], site))
        if not asked:
            return np.zeros((task.scores, len(by_site)))
        total = await fed.among(asked[:MOST_ASKED]).combine(key, task, Attributed, combine)
        return total.scores / total.examples.clip(min=1)[:, None]

    def ranked(self, scores: np.ndarray) -> Ranking:
        return Ranking.of(self.keepers or self.contributions.sites, scores)
