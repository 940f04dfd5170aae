"""Sites ranked by their part in something."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from fedcore.values import Value

CLOSE = 0.8  # a runner-up with this much of the first site's share makes a ranking inconclusive


class Share(Value):
    site: str
    score: float  # in logits; below 0 for a site that pushed the other way
    share: float  # from 0 to 1


class Ranking(Value):
    sites: list[Share]  # the most responsible first
    is_partial: bool = False  # is a site missing from it?

    @classmethod
    def of(cls, sites: Sequence[str], scores: np.ndarray, shares: np.ndarray | None = None) -> Self:
        """By default a site's share is its part of all the scores that are above 0."""
        shares = scores.clip(min=0) / (scores.clip(min=0).sum() or 1) if shares is None else shares
        order = np.argsort(-scores, kind="stable")
        return cls(sites=[Share(site=sites[index], score=scores[index], share=shares[index]) for index in order])

    @property
    def is_conclusive(self) -> bool:
        first, second = [*(one.share for one in self.sites[:2]), 0, 0][:2]
        return not self.is_partial and second < CLOSE * first

    def score_of(self, site: str) -> float:
        return next((one.score for one in self.sites if one.site == site), 0)
