"""The scores that provenance attributes to sites, and the sites' rankings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fedcore.core.values import Value
from fedcore.models.classifier import ModelConfig
from fedcore.models.predicting import problem_of

CLOSE = 0.8  # a runner-up with this much of the first site's share makes a ranking inconclusive


class AttributionTarget(NamedTuple):
    """A score to explain: a weighted sum of the logits of some inputs."""

    inputs: np.ndarray  # already preprocessed
    coefficients: np.ndarray  # (inputs, all of the model's logits), and for a segmenter the inputs' own axes too


def margin(card: ModelConfig, label: int) -> np.ndarray:
    """The coefficients of a class's logit. Where logits compete it is less their mean, as a shift of all is nothing."""
    coefficients = np.full(card.logits, -1 / card.logits if card.has_one_class or card.segments else 0.0)
    coefficients[card.outputs[label]] += 1
    return coefficients


def preference(card: ModelConfig, outcome: int, over: int) -> np.ndarray:
    """The coefficients of how far the model prefers one of the problem's outcomes to another."""
    coefficients, directions = np.zeros(card.logits), problem_of(card).outcomes(card.classes).directions
    coefficients[slice(None) if card.segments else card.outputs] = np.sign(directions[outcome] - directions[over])
    return coefficients


def over_pixels(coefficients: np.ndarray, where: np.ndarray) -> np.ndarray:
    """A segmenter's coefficients for the mean of that score over some pixels of one window."""
    return np.multiply.outer(coefficients, where / max(1, where.sum()))


class Share(Value):
    site: str
    score: float  # in logits; below 0 for a site that pushed the other way
    share: float  # from 0 to 1


class Ranking(Value):
    sites: list[Share]  # the most responsible first
    is_partial: bool = False  # whether a site is missing from it

    @classmethod
    def of(cls, sites: Sequence[str], scores: np.ndarray, shares: np.ndarray | None = None) -> Self:
        """Ranks the sites by `scores`. By default a site's share is its fraction of the sum of the positive scores."""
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
    """One site's part in a prediction.

    Attributes:
        site: The site's name.
        score: Its credit for the prediction. It is below 0 if the site pushed the other way.
        share: Its share of the credit, from 0 to 1.
        layers: The score's parts by layer, in the network's order, if they were asked for.
        added: The logits that its updates added over the whole run, including what all sites taught alike.
    """

    site: str
    score: float
    share: float
    layers: dict[str, float] | None
    added: float | None = None


@dataclass(frozen=True)
class Trace:
    """The sites that taught the model one prediction.

    Attributes:
        input: The input's name.
        label: The class that is traced, by default the predicted one. For a number, it is that number's name.
        sites: The sites' scores, the most responsible first.
        conclusive: Whether the first site is clearly ahead of the second.
        change: The change in the label's margin over the whole run. It is None in the trace of one round.
        remainder: The part of that change that is attributed to no site.
    """

    input: str
    label: str
    sites: list[SiteScore]
    conclusive: bool
    change: float | None = None
    remainder: float | None = None
