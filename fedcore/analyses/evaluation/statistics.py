"""Accuracy, F1 and loss, from counts that add up across sites.

All that testing needs of a model's answers, as counts and histograms that add up across sites.
"""

from typing import Annotated, Self

import numpy as np
from pydantic.alias_generators import to_camel

from fedcore.core.values import Array, Value
from fedcore.protocol.sums import Bounds

# Even on asinh of the log-odds: 0.02 wide near a probability of a half, and a sure model's scores still spread out.
EDGES = np.sinh(np.linspace(-5, 5, 511))
CONFIDENCE_BINS = 15


class ValidationMetrics(Value):
    accuracy: float
    macro_f1: float
    weighted_f1: float
    loss: float

    def as_written(self) -> dict[str, float]:
        """Named as in summary.json and TensorBoard."""
        return {to_camel(name): getattr(self, name) for name in ValidationMetrics.model_fields}


class ConfusionStats(Value):
    confusion: Annotated[Array, Bounds(low=0)]  # (true class, predicted class)
    loss: Annotated[float, Bounds(low=0)]  # cross-entropy, summed

    @classmethod
    def zero(cls, classes: int) -> Self:
        return cls(confusion=np.zeros((classes, classes), np.int64), loss=0)

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        confusion = np.zeros((logits.shape[1],) * 2, np.int64)
        np.add.at(confusion, (labels, logits.argmax(axis=1)), 1)
        return cls(confusion=confusion, loss=-log_softmax(logits)[np.arange(len(labels)), labels].sum())

    def metrics(self) -> ValidationMetrics:
        right, true, predicted = self.confusion.diagonal(), self.confusion.sum(axis=1), self.confusion.sum(axis=0)
        macro, weighted = map(float, f1_scores(right, true, predicted))
        return ValidationMetrics(
            accuracy=right.sum() / true.sum(), macro_f1=macro, weighted_f1=weighted, loss=self.loss / true.sum()
        )


def f1_scores(right: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Macro and weighted, from counts whose last axis is the classes."""
    f1 = 2 * right / (true + predicted).clip(min=1)
    seen = true + predicted > 0  # as in scikit-learn, a class that is neither present nor predicted has no F1
    return f1.sum(axis=-1) / seen.sum(axis=-1), (f1 * true).sum(axis=-1) / true.sum(axis=-1)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


class Scores(Value):
    tally: ConfusionStats
    histograms: Annotated[Array, Bounds(low=0)]  # (classes, other classes' images and its own, bins of its log-odds)
    calibration: Annotated[Array, Bounds(low=0)]  # (bins of the top probability, images and right ones and its sum)
    squared_error: Annotated[float, Bounds(low=0)]  # of the probabilities, summed

    @classmethod
    def zero(cls, classes: int) -> Self:
        return cls.of(np.empty((0, classes)), np.empty(0, np.int64))

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        classes, log_chances = np.arange(logits.shape[1]), log_softmax(logits)
        is_own, chances = labels[:, None] == classes, np.exp(log_chances)
        log_odds = log_chances - np.log(np.maximum(-np.expm1(log_chances), 1e-300))
        histograms = np.zeros((len(classes), 2, len(EDGES) + 1), np.int64)
        np.add.at(histograms, (classes, is_own.astype(int), EDGES.searchsorted(log_odds)), 1)

        confidence, calibration = chances.max(axis=1), np.zeros((CONFIDENCE_BINS, 3))
        rows = np.stack([np.ones(len(labels)), logits.argmax(axis=1) == labels, confidence], axis=1)
        np.add.at(calibration, np.ceil(confidence * CONFIDENCE_BINS).astype(int) - 1, rows)
        squared_error = np.square(chances - is_own).sum()
        return cls(
            tally=ConfusionStats.of(logits, labels),
            histograms=histograms,
            calibration=calibration,
            squared_error=squared_error,
        )
