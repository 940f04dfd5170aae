"""The interface of a prediction problem, which gives a model's raw outputs their meaning.

Training, evaluation and explanation ask the problem for a loss, a prediction, a score or a metric, so that none of them
needs to know about softmax or class indices. `fedcore.models.predicting.problem_of` gives a model's problem.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from fedcore.core.values import Value

if TYPE_CHECKING:
    from torch import Tensor

PROBLEMS = "fedcore.problems"  # the entry point group
Statistic = TypeVar("Statistic", bound=Value)
Outputs = TypeVar("Outputs", np.ndarray, "Tensor")


class Prediction(NamedTuple):
    probabilities: np.ndarray  # (examples, classes)
    labels: np.ndarray  # (examples,)


@dataclass(frozen=True)
class Metric(Generic[Statistic]):
    """A metric in three parts, so that sites can send statistics that add up and never their predictions."""

    zero: Callable[[int], Statistic]  # the statistic of no examples, for a model with so many outputs
    of: Callable[..., Statistic]  # the statistic of some outputs and their targets. The test's also takes `patients`.
    result: Callable[[Statistic], Value]  # the metric's values, from a sum of statistics


class Problem(ABC):
    """A kind of prediction problem: how outputs become a loss, a prediction, a score to explain, and metrics.

    Attributes:
        metrics: The summable metrics by name. Each round is validated with "validation", and the model is tested
            with "test".

    Example:
        >>> problem = problem_of(model.card)
        >>> problem.predict(np.array([[0.0, 2.0]])).labels
        array([1])
    """

    metrics: Mapping[str, Metric[Any]]

    @abstractmethod
    def loss(
        self, outputs: "Tensor", targets: "Tensor", focal_gamma: float = 0.0, label_smoothing: float = 0.0
    ) -> "Tensor":
        """The training loss of each example. It is not reduced, so that DP-SGD can clip each example's gradient.

        Args:
            outputs: The model's outputs, with a row for each example.
            targets: The examples' targets.
            focal_gamma: The exponent of the focal factor. 0 turns it off.
            label_smoothing: The share of each target that is spread evenly over all classes.

        Returns:
            A tensor of shape (examples,). A batch's loss is `(weights * losses).sum() / weights.sum()`.
        """

    @abstractmethod
    def balancing_weights(self, targets: np.ndarray) -> np.ndarray:
        """Weights for the examples' losses, with which rare targets count as much as common ones.

        Args:
            targets: The targets of all of a site's training examples.

        Returns:
            One weight for each example.
        """

    @abstractmethod
    def predict(self, outputs: "np.ndarray | Tensor") -> Prediction:
        """Turns outputs into predictions.

        Args:
            outputs: The model's outputs, with a row for each example.

        Returns:
            The probabilities, in float64, and the predicted labels.
        """

    @abstractmethod
    def explained(self, outputs: Outputs, choice: "int | Outputs", centred: bool = False) -> Outputs:
        """The scalar score that heatmaps, TCAV and provenance explain. It is differentiable if `outputs` is.

        Args:
            outputs: The model's outputs, with a row for each example, as an array or a tensor.
            choice: The output to explain: one for all examples, or one for each.
            centred: Whether to leave out what shifts all outputs alike, and so changes no prediction.

        Returns:
            One score for each example.
        """
