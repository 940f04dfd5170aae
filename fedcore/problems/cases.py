"""A model's outputs for some examples, with their targets and patients. They never leave a site.

Every figure is a sum over such cases. Each problem has its own kind, which says what the model answered and whether it
was right.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from fedcore.problems.decision import ARGMAX, Decision
from fedcore.problems.ranking import score_of
from fedcore.problems.tallies import ConfusionStats, Tally
from fedcore.problems.value_scale import STANDARD, ValueScale

RATES = ("sensitivity", "specificity", "ppv", "npv")  # of a class against the rest
Ratio = tuple[np.ndarray, np.ndarray]  # what each example adds to a figure's numerator, and to its denominator


@dataclass(frozen=True)
class Cases(ABC):
    """The outputs, targets and patients of some examples, with the model's decision rule."""

    logits: np.ndarray  # (examples, outputs)
    labels: np.ndarray  # the targets
    patients: np.ndarray  # a number for each example's patient
    decision: Decision = ARGMAX
    scale: ValueScale = STANDARD

    @abstractmethod
    def tally(self) -> Tally:
        """The summable statistic with which a round is validated."""

    @abstractmethod
    def ratios(self, positive: int | None) -> dict[str, Ratio]:
        """The metrics that are reported for a group of patients, each as a ratio of two sums over the examples."""

    @abstractmethod
    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """The true and the predicted indices into `Problem.outcomes`, each as (examples, predictions per example)."""

    @abstractmethod
    def against_rest(self) -> tuple[np.ndarray, np.ndarray]:
        """The one-vs-rest labels and the scores that rank the examples, each as (examples, outputs)."""

    @abstractmethod
    def strata(self) -> np.ndarray:
        """Which stratum of like targets each example is in, as (examples, strata). An example may be in none."""

    def sides(self, positive: int | None) -> np.ndarray | None:
        """Whether each example is a negative and a positive of the `RATES`, as (examples, 2). None without rates."""
        return None

    def conformity(self) -> np.ndarray:
        """How well each target fits the prediction, from 0 to 1. A conformal threshold is a quantile of these."""
        raise NotImplementedError


@dataclass(frozen=True)
class ClassCases(Cases):
    """The cases of multiclass classification, in which an example's target is the index of its one class."""

    are_ordered: ClassVar[bool] = False

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self.decision.softmax(self.logits)

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.decision.labels(self.probabilities)

    @cached_property
    def scores(self) -> np.ndarray:
        return score_of(self.probabilities)

    @property
    def is_positive(self) -> np.ndarray:
        return self.labels[:, None] == np.arange(self.logits.shape[1])

    @property
    def is_called(self) -> np.ndarray:
        return self.predicted[:, None] == np.arange(self.logits.shape[1])

    @property
    def is_right(self) -> np.ndarray:
        return (self.is_called == self.is_positive).all(axis=1)

    def rate_trials(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each of the `RATES`, which examples are hits and which are trials, as (examples, classes)."""
        actual, called = self.is_positive, self.is_called
        return [(called, actual), (~called, ~actual), (actual, called), (~actual, ~called)]

    def losses(self, temperature: float) -> tuple[float, float]:
        """The summed cross-entropy against the labels, and against uniform targets."""
        shifted = (self.logits - self.logits.max(axis=1, keepdims=True)) / temperature
        logs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        return -logs[self.is_positive].sum(), -logs.mean(axis=1).sum()

    def claims(self) -> tuple[np.ndarray, np.ndarray]:
        """The confidences whose calibration is measured, and whether the prediction behind each one is right."""
        return self.probabilities.max(axis=1), self.logits.argmax(axis=1) == self.labels

    def tally(self) -> Tally:
        confusion = np.zeros((self.logits.shape[1],) * 2, np.int64)
        np.add.at(confusion, (self.labels, self.predicted), 1)
        return ConfusionStats(confusion=confusion, loss=self.losses(self.decision.temperature)[0])

    def ratios(self, positive: int | None) -> dict[str, Ratio]:
        rated = self._rated(positive)
        rates = (
            ((hit & trial)[:, rated].sum(axis=1), trial[:, rated].sum(axis=1)) for hit, trial in self.rate_trials()
        )
        return {"accuracy": (self.is_right, np.ones(len(self.labels), bool)), **dict(zip(RATES, rates, strict=True))}

    def sides(self, positive: int | None) -> np.ndarray | None:
        if not (rated := self._rated(positive)):
            return None
        return np.stack([(~self.is_positive[:, rated]).any(axis=1), self.is_positive[:, rated].any(axis=1)], axis=1)

    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        return self.labels[:, None], self.predicted[:, None]

    def against_rest(self) -> tuple[np.ndarray, np.ndarray]:
        return self.is_positive, self.scores

    def strata(self) -> np.ndarray:
        return self.is_positive

    def conformity(self) -> np.ndarray:
        return self.probabilities[self.is_positive]

    def _rated(self, positive: int | None) -> list[int]:
        """The classes whose trials a group's `RATES` count."""
        return [] if positive is None else [positive]
