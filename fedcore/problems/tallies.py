"""The smallest summable statistics of each problem, with which every round is validated."""

import math
from typing import Annotated

import numpy as np
from pydantic.alias_generators import to_camel

from fedcore.core.values import Array, IfSet, Value
from fedcore.protocol.sums import Bounds


class ValidationMetrics(Value):
    """The metrics of one round's validation. Those that do not apply to the problem are None."""

    accuracy: float | None = None
    macro_f1: float | None = None
    weighted_f1: float | None = None
    loss: float
    auroc: Annotated[float | None, IfSet] = None  # only if it chooses the best round
    kappa: Annotated[float | None, IfSet] = None
    mae: Annotated[float | None, IfSet] = None
    rmse: Annotated[float | None, IfSet] = None
    dice: Annotated[float | None, IfSet] = None

    def as_written(self) -> dict[str, float]:
        """The metrics under the names that summary.json and TensorBoard use."""
        return {to_camel(name): value for name, value in self if value is not None}


class ConfusionStats(Value):
    """The confusion matrix and summed loss of examples that have one class each."""

    confusion: Annotated[Array, Bounds(low=0)]  # (true class, predicted class)
    loss: Annotated[float, Bounds(low=0)]  # cross-entropy, summed

    @property
    def examples(self) -> int:
        return int(self.confusion.sum())

    @property
    def positives(self) -> np.ndarray:
        return self.confusion.sum(axis=1)

    def metrics(self) -> ValidationMetrics:
        correct = self.confusion.diagonal()
        macro, weighted = map(float, f1_scores(correct, self.positives, self.confusion.sum(axis=0)))
        accuracy, loss = correct.sum() / self.examples, self.loss / self.examples
        return ValidationMetrics(accuracy=accuracy, macro_f1=macro, weighted_f1=weighted, loss=loss)


class LabelStats(Value):
    """Each label's confusion matrix, and the summed loss, of examples that have any number of labels."""

    confusions: Annotated[Array, Bounds(low=0)]  # (labels, whether the example has it, whether the model says so)
    right: Annotated[int, Bounds(low=0)]  # the examples that have no mistake in any label
    loss: Annotated[float, Bounds(low=0)]  # each example's mean binary cross-entropy, summed

    @property
    def examples(self) -> int:
        return int(self.confusions[0].sum())

    @property
    def positives(self) -> np.ndarray:
        return self.confusions[:, 1].sum(axis=1)

    def metrics(self) -> ValidationMetrics:
        macro = weighted = None
        if self.positives.any():
            called = self.confusions[:, :, 1].sum(axis=1)
            macro, weighted = map(float, f1_scores(self.confusions[:, 1, 1], self.positives, called))
        accuracy, loss = self.right / self.examples, self.loss / self.examples
        return ValidationMetrics(accuracy=accuracy, macro_f1=macro, weighted_f1=weighted, loss=loss)


class ErrorStats(Value):
    """The summed errors and loss of a regression, in standard units."""

    examples: Annotated[int, Bounds(low=0)]
    absolute: Annotated[float, Bounds(low=0)]
    squared: Annotated[float, Bounds(low=0)]
    loss: Annotated[float, Bounds(low=0)]

    def metrics(self, spread: float) -> ValidationMetrics:
        mae, rmse = self.absolute / self.examples, math.sqrt(self.squared / self.examples)
        return ValidationMetrics(mae=spread * mae, rmse=spread * rmse, loss=self.loss / self.examples)


class DiceStats(Value):
    """The summed Dice and loss of a segmenter."""

    examples: Annotated[int, Bounds(low=0)]
    patients: Annotated[int, Bounds(low=0)]  # whose masks are not all empty
    dice: Annotated[float, Bounds(low=0)]  # summed over those patients
    loss: Annotated[float, Bounds(low=0)]

    def metrics(self) -> ValidationMetrics:
        return ValidationMetrics(
            dice=self.dice / self.patients if self.patients else None, loss=self.loss / self.examples
        )


Tally = ConfusionStats | LabelStats | ErrorStats | DiceStats


def f1_scores(correct: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Macro-F1 and weighted F1, from counts whose last axis is the classes."""
    f1 = 2 * correct / (true + predicted).clip(min=1)
    seen = true + predicted > 0  # a class that is neither present nor predicted has no F1
    return f1.sum(axis=-1) / seen.sum(axis=-1), (f1 * true).sum(axis=-1) / true.sum(axis=-1)
