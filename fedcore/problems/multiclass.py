"""Multiclass classification: each example has exactly one class, and the model gives a logit for each class.

Its metrics are computed from confusion matrices and histograms, which add up across sites.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from pydantic.alias_generators import to_camel

from fedcore.core.values import Array, IfSet, Value
from fedcore.problems.base import Metric, Outputs, Prediction, Problem
from fedcore.problems.decision import ARGMAX, Decision
from fedcore.problems.patients import moments_of
from fedcore.problems.ranking import Ranking, first_bins, histogram, score_of
from fedcore.protocol.sums import Bounds

if TYPE_CHECKING:
    from torch import Tensor

CONFIDENCE_BINS = 15
RATES = ("sensitivity", "specificity", "ppv", "npv")  # of a class against the rest


@dataclass(frozen=True)
class Cases:
    """A model's outputs for some examples, with their labels and patients. It never leaves a site."""

    logits: np.ndarray  # (examples, classes)
    labels: np.ndarray
    patients: np.ndarray  # a number for each example's patient
    decision: Decision = ARGMAX

    @cached_property
    def probabilities(self) -> np.ndarray:
        logits = self.logits / self.decision.temperature
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.decision.labels(self.probabilities)

    @cached_property
    def scores(self) -> np.ndarray:
        return score_of(self.probabilities)

    @property
    def is_positive(self) -> np.ndarray:
        return self.labels[:, None] == np.arange(self.logits.shape[1])

    def rate_trials(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each of the `RATES`, which examples are hits and which are trials, as (examples, classes)."""
        actual, called = self.is_positive, self.predicted[:, None] == np.arange(self.logits.shape[1])
        return [(called, actual), (~called, ~actual), (actual, called), (~actual, ~called)]


class ValidationMetrics(Value):
    accuracy: float
    macro_f1: float
    weighted_f1: float
    loss: float
    auroc: Annotated[float | None, IfSet] = None  # only if it chooses the best round

    def as_written(self) -> dict[str, float]:
        """The metrics under the names that summary.json and TensorBoard use."""
        return {to_camel(name): value for name, value in self if value is not None}


class ConfusionStats(Value):
    confusion: Annotated[Array, Bounds(low=0)]  # (true class, predicted class)
    loss: Annotated[float, Bounds(low=0)]  # cross-entropy, summed

    @classmethod
    def zero(cls, classes: int) -> Self:
        return cls(confusion=np.zeros((classes, classes), np.int64), loss=0)

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, decision: Decision = ARGMAX) -> Self:
        confusion, rows = np.zeros((logits.shape[1],) * 2, np.int64), np.arange(len(labels))
        np.add.at(confusion, (labels, Cases(logits, labels, rows, decision).predicted), 1)
        return cls(confusion=confusion, loss=-log_softmax(logits / decision.temperature)[rows, labels].sum())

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


class Proportions(Value):
    """The `Moments` of each metric that is a proportion, from which its interval by patient follows."""

    accuracy: Annotated[Array, Bounds(low=0)]
    rates: Annotated[Array, Bounds(low=0)]  # (classes, RATES, moments)
    coverage: Annotated[Array, Bounds(low=0)]  # of the prediction sets. Without those, it has no trials.
    set_sizes: Annotated[Array, Bounds(low=0)]  # the empty sets, those of one class, and the classes in all sets

    @classmethod
    def of(cls, cases: Cases) -> Self:
        everyone, sets = np.ones(len(cases.labels), bool), cases.decision.sets(cases.probabilities)
        sizes = np.empty(0, np.int64) if sets is None else sets.sum(axis=1)
        is_covered, has_set = (everyone, ~everyone) if sets is None else (sets[cases.is_positive], everyone)
        return cls(
            accuracy=moments_of(cases.predicted == cases.labels, everyone, cases.patients),
            rates=np.stack([moments_of(*trials, cases.patients) for trials in cases.rate_trials()], axis=1),
            coverage=moments_of(is_covered, has_set, cases.patients),
            set_sizes=np.array([(sizes == 0).sum(), (sizes == 1).sum(), sizes.sum()]),
        )


class Scores(Value):
    """The summable statistics of the test metrics: accuracy, F1, rates, AUROC, calibration error and Brier score."""

    tally: ConfusionStats
    proportions: Proportions
    histograms: Annotated[Array, Bounds(low=0)]  # (the first bins of all classes, negatives and positives)
    calibration: Annotated[Array, Bounds(low=0)]  # for each confidence bin: examples, correct ones, total confidence
    squared_error: Annotated[float, Bounds(low=0)]  # of the probabilities, summed

    @classmethod
    def zero(cls, classes: int) -> Self:
        return cls.of(np.empty((0, classes)), np.empty(0, np.int64))

    @classmethod
    def of(
        cls, logits: np.ndarray, labels: np.ndarray, patients: np.ndarray | None = None, decision: Decision = ARGMAX
    ) -> Self:
        """Without `patients`, each example is a patient of its own."""
        cases = Cases(logits, labels, np.arange(len(labels)) if patients is None else patients, decision)
        confidence, calibration = cases.probabilities.max(axis=1), np.zeros((CONFIDENCE_BINS, 3))
        rows = np.stack([np.ones(len(labels)), logits.argmax(axis=1) == labels, confidence], axis=1)
        np.add.at(calibration, np.ceil(confidence * CONFIDENCE_BINS).astype(int) - 1, rows)
        return cls(
            tally=ConfusionStats.of(logits, labels, decision),
            proportions=Proportions.of(cases),
            histograms=histogram(first_bins(logits.shape[1]), cases.scores, cases.is_positive),
            calibration=calibration,
            squared_error=np.square(cases.probabilities - cases.is_positive).sum(),
        )

    def ranking(self) -> Ranking:
        return Ranking.of(first_bins(len(self.tally.confusion)), self.histograms)

    def with_small_bins_rounded(self, min_examples: int) -> Self:
        """Rounds the mean confidence of a bin with too few examples to 0.01, as an exact one would identify them."""
        counts, hits, confidence = self.calibration.T
        rounded = counts * (confidence / counts.clip(min=1)).round(2)
        calibration = np.stack([counts, hits, np.where(counts < min_examples, rounded, confidence)], axis=1)
        return self.model_copy(update={"calibration": calibration})


class Multiclass(Problem):
    """Softmax and cross-entropy, optionally with label smoothing and the focal factor (Lin et al. 2017)."""

    def __init__(self, decision: Decision = ARGMAX) -> None:
        self.decision = decision
        self.metrics = {
            "validation": Metric(
                ConfusionStats.zero, partial(ConfusionStats.of, decision=decision), ConfusionStats.metrics
            ),
            "test": Metric(Scores.zero, partial(Scores.of, decision=decision), lambda total: total.tally.metrics()),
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

        logits = torch.as_tensor(outputs).detach().double() / self.decision.temperature
        probabilities = logits.softmax(dim=1).cpu().numpy()
        return Prediction(probabilities, self.decision.labels(probabilities))

    def explained(self, outputs: Outputs, choice: "int | Outputs", centred: bool = False) -> Outputs:
        """The class's logit. When centred it is the margin: that logit less the mean logit."""
        logits = outputs[np.arange(len(outputs)), choice]
        return logits - outputs.mean(1) if centred else logits
