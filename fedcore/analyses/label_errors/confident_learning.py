"""Confident learning (Northcutt, Jiang and Chuang 2021): the examples whose labels are most in doubt.

An example is confidently of a class if it is as probable there as that class's own examples are on average. The share
of a label's confident examples that are of another class estimates how many of its examples are wrong. So many are
listed, by the margin of another class over the label. Each site estimates its own shares, as sites err differently.
"""

from typing import Annotated, NamedTuple, Self

import numpy as np
from scipy.special import softmax

from fedcore.core.values import Array, Value
from fedcore.protocol.sums import GROUPS, Bounds

CLEAR = 0.5  # a larger margin is always listed, as the estimate is too low where only one class is mislabelled


class ClassScores(Value):
    """Sums over the examples that have each label."""

    counts: Annotated[Array, GROUPS]  # (classes,)
    confidence: Annotated[Array, Bounds(low=0)]  # the label's own probability

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        has_label = labels[:, None] == np.arange(logits.shape[1])
        confidence = (softmax(logits, axis=1) * has_label).sum(axis=0)
        return cls(counts=has_label.sum(axis=0), confidence=confidence)

    @property
    def thresholds(self) -> np.ndarray:
        """Each class's mean self-confidence. It is infinite for a class that no site has."""
        return np.where(self.counts > 0, self.confidence / self.counts.clip(min=1), np.inf)


class Doubts(NamedTuple):
    """The examples whose labels are in doubt."""

    rows: np.ndarray  # the most doubtful first
    suggested: np.ndarray  # a class for each
    margins: np.ndarray  # its probability less the label's


def doubts_in(logits: np.ndarray, labels: np.ndarray, thresholds: np.ndarray) -> Doubts:
    """Lists the doubtful examples among one site's, given the pooled `thresholds`."""
    probabilities, has_label = softmax(logits, axis=1), labels[:, None] == np.arange(logits.shape[1])
    rivals = np.where(has_label, -1, probabilities)
    margins, is_confident = rivals.max(axis=1) - probabilities[has_label], probabilities >= thresholds
    is_counted, confident_classes = is_confident.any(axis=1), (probabilities * is_confident).argmax(axis=1)
    order, is_listed = np.argsort(-margins, kind="stable"), margins > CLEAR
    for label in np.unique(labels[is_counted]):
        own = order[labels[order] == label]
        wrong = np.mean(confident_classes[own[is_counted[own]]] != label)
        is_listed[own[: round(wrong * len(own))]] = True
    rows = order[(is_listed & (margins > 0))[order]]
    return Doubts(rows, rivals[rows].argmax(axis=1), margins[rows])
