"""Multiclass classification: each example has exactly one class, and the model gives a logit for each class.

Its metrics are computed from confusion matrices and histograms, which add up across sites.
"""

from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from pydantic.alias_generators import to_camel

from fedcore.core.values import Array, Value
from fedcore.problems.base import Metric, Outputs, Prediction, Problem
from fedcore.protocol.sums import Bounds

if TYPE_CHECKING:
    from torch import Tensor

# Histogram bins, evenly spaced in asinh(log-odds). They are 0.02 wide near a probability of one half, and a confident
# model's scores still spread over many of them.
EDGES = np.sinh(np.linspace(-5, 5, 511))
CONFIDENCE_BINS = 15


class ValidationMetrics(Value):
    accuracy: float
    macro_f1: float
    weighted_f1: float
    loss: float

    def as_written(self) -> dict[str, float]:
        """The metrics under the names that summary.json and TensorBoard use."""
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
        correct, true, predicted = self.confusion.diagonal(), self.confusion.sum(axis=1), self.confusion.sum(axis=0)
        macro, weighted = map(float, f1_scores(correct, true, predicted))
        return ValidationMetrics(
            accuracy=correct.sum() / true.sum(), macro_f1=macro, weighted_f1=weighted, loss=self.loss / true.sum()
        )


def f1_scores(correct: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Macro-F1 and weighted F1, from counts whose last axis is the classes."""
    f1 = 2 * correct / (true + predicted).clip(min=1)
    seen = true + predicted > 0  # as in scikit-learn, a class that is neither present nor predicted has no F1
    return f1.sum(axis=-1) / seen.sum(axis=-1), (f1 * true).sum(axis=-1) / true.sum(axis=-1)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


class Scores(Value):
    """The sufficient statistics of the test metrics: accuracy, F1, AUROC, calibration error and the Brier score."""

    tally: ConfusionStats
    histograms: Annotated[Array, Bounds(low=0)]  # (classes, negatives and positives, bins of the log-odds)
    calibration: Annotated[Array, Bounds(low=0)]  # for each confidence bin: examples, correct ones, total confidence
    squared_error: Annotated[float, Bounds(low=0)]  # of the probabilities, summed

    @classmethod
    def zero(cls, classes: int) -> Self:
        return cls.of(np.empty((0, classes)), np.empty(0, np.int64))

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        classes, log_probabilities = np.arange(logits.shape[1]), log_softmax(logits)
        is_positive, probabilities = labels[:, None] == classes, np.exp(log_probabilities)
        log_odds = log_probabilities - np.log(np.maximum(-np.expm1(log_probabilities), 1e-300))
        histograms = np.zeros((len(classes), 2, len(EDGES) + 1), np.int64)
        np.add.at(histograms, (classes, is_positive.astype(int), EDGES.searchsorted(log_odds)), 1)

        confidence, calibration = probabilities.max(axis=1), np.zeros((CONFIDENCE_BINS, 3))
        rows = np.stack([np.ones(len(labels)), logits.argmax(axis=1) == labels, confidence], axis=1)
        np.add.at(calibration, np.ceil(confidence * CONFIDENCE_BINS).astype(int) - 1, rows)
        squared_error = np.square(probabilities - is_positive).sum()
        stats = ConfusionStats.of(logits, labels)
        return cls(tally=stats, histograms=histograms, calibration=calibration, squared_error=squared_error)

    def with_small_bins_rounded(self, min_examples: int) -> Self:
        """Rounds the mean confidence of a bin with too few examples to 0.01, as an exact one would identify them."""
        counts, hits, confidence = self.calibration.T
        rounded = counts * (confidence / counts.clip(min=1)).round(2)
        calibration = np.stack([counts, hits, np.where(counts < min_examples, rounded, confidence)], axis=1)
        return self.model_copy(update={"calibration": calibration})


class Multiclass(Problem):
    """Softmax and cross-entropy, optionally with label smoothing and the focal factor (Lin et al. 2017)."""

    def __init__(self) -> None:
        self.metrics = {
            "validation": Metric(ConfusionStats.zero, ConfusionStats.of, ConfusionStats.metrics),
            "test": Metric(Scores.zero, Scores.of, lambda total: total.tally.metrics()),
        }

    def loss(
        self, outputs: "Tensor", targets: "Tensor", focal_gamma: float = 0.0, label_smoothing: float = 0.0
    ) -> "Tensor":
        from torch.nn.functional import cross_entropy

        losses = cross_entropy(outputs, targets, reduction="none", label_smoothing=label_smoothing)
        if focal_gamma:
            error = 1 - outputs.softmax(dim=1).gather(1, targets[:, None])[:, 0]
            losses = losses * error.clamp(min=1e-7) ** focal_gamma  # for gamma < 1, the gradient at 0 is infinite
        return losses

    def balancing_weights(self, targets: np.ndarray) -> np.ndarray:
        """The inverse frequency of each example's class."""
        return len(targets) / np.bincount(targets)[targets]

    def predict(self, outputs: "np.ndarray | Tensor") -> Prediction:
        import torch

        logits = torch.as_tensor(outputs).detach()
        return Prediction(logits.double().softmax(dim=1).cpu().numpy(), logits.cpu().numpy().argmax(axis=1))

    def explained(self, outputs: Outputs, choice: "int | Outputs", centred: bool = False) -> Outputs:
        """The class's logit. When centred it is the margin: that logit less the mean logit."""
        logits = outputs[np.arange(len(outputs)), choice]
        return logits - outputs.mean(1) if centred else logits
