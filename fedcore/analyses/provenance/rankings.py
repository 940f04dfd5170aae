"""Sites ranked by their part in something.

The answer to "who taught the model this prediction?". It is part of the Python interface.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedcore.core.values import Value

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


@dataclass(frozen=True)
class SiteScore:
    site: str
    score: float
    share: float
    layers: dict[str, float] | None  # the score's parts, in the network's order
    added: float | None = None  # logits, by the site's updates over the whole run, with what all sites taught alike


@dataclass(frozen=True)
class Trace:
    input: str
    label: str
    sites: list[SiteScore]  # the most responsible first
    conclusive: bool
    change: float | None = None  # of the label's margin over the whole run
    remainder: float | None = None  # the part of it that is no site's
