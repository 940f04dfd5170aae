"""All that testing needs of a model's answers, as counts and histograms that add up across sites."""

from typing import Annotated, Self

import numpy as np

from fedcore.federation.sums import Bounds
from fedcore.training.metrics import Tally, log_softmax
from fedcore.values import Array, Value

# Even on asinh of the log-odds: 0.02 wide near a probability of a half, and a sure model's scores still spread out.
EDGES = np.sinh(np.linspace(-5, 5, 511))
CONFIDENCE_BINS = 15


class Scores(Value):
    tally: Tally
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
            tally=Tally.of(logits, labels), histograms=histograms, calibration=calibration, squared_error=squared_error
        )
