"""The interface of a prediction problem, which gives a model's raw outputs their meaning.

Training, evaluation and explanation ask the problem for a target, a loss, a prediction, a score or a metric, so that
none of them needs to know about softmax or class indices. `fedcore.models.predicting.problem_of` gives a model's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from fedcore.core.values import Value
from fedcore.data.manifest import Example
from fedcore.data.patients import patient_numbers
from fedcore.problems.cases import Cases
from fedcore.problems.decision import ARGMAX, Decision
from fedcore.problems.tallies import ValidationMetrics
from fedcore.problems.value_scale import STANDARD, ValueScale
from fedcore.spec.train import SelectBy

if TYPE_CHECKING:
    from torch import Tensor

PROBLEMS = "fedcore.problems"  # the entry point group
Statistic = TypeVar("Statistic", bound=Value)
Outputs = TypeVar("Outputs", np.ndarray, "Tensor")


class Prediction(NamedTuple):
    probabilities: np.ndarray  # (examples, classes). For a number, it is the logistic of its standard score.
    labels: np.ndarray  # (examples,): the class that is explained unless another is asked for


class Outcomes(NamedTuple):
    """The outcomes that a model can mistake for one another. Provenance counts and traces mistakes by them."""

    names: list[str]
    directions: np.ndarray  # (outcomes, classes): each one's logit, as a weighted sum of the model's


@dataclass(frozen=True)
class Metric(Generic[Statistic]):
    """A metric in two parts, so that sites can send statistics that add up and never their predictions."""

    of: Callable[[Any], Statistic]  # the statistic of some `Cases`. With no cases it is the sum's zero.
    result: Callable[[Statistic], ValidationMetrics]  # the main figures, from a sum of statistics


class Problem(ABC):
    """A kind of prediction problem: how outputs become a loss, a prediction, a score to explain, and metrics.

    Args:
        decision: The model's temperature and thresholds.
        scale: For regression, the centre and spread of the target.

    Attributes:
        selects_by: The validation metrics that can choose the best round. The first is the default.

    Example:
        >>> problem = problem_of(model.card)
        >>> problem.predict(np.array([[0.0, 2.0]])).labels
        array([1])
    """

    selects_by: ClassVar[tuple[SelectBy, ...]]
    kind_of_cases: ClassVar[type[Cases]]

    def __init__(self, decision: Decision = ARGMAX, scale: ValueScale = STANDARD) -> None:
        self.decision, self.scale = decision, scale

    @property
    @abstractmethod
    def metrics(self) -> Mapping[str, Metric[Any]]:
        """The summable metrics: "validation" for each round, and "test" for the final model."""

    @abstractmethod
    def targets(self, examples: Sequence[Example], classes: Sequence[str]) -> np.ndarray:
        """What the model is to learn of each example, whose label is spelt as in `classes`."""

    @abstractmethod
    def loss(
        self, outputs: "Tensor", targets: "Tensor", focal_gamma: float = 0.0, label_smoothing: float = 0.0
    ) -> "Tensor":
        """The training loss of each target. It is not reduced, so that it can be weighted.

        Args:
            outputs: The model's outputs, with a row for each example.
            targets: The examples' targets.
            focal_gamma: The exponent of the focal factor. 0 turns it off.
            label_smoothing: The share of each target that is spread evenly over all classes.

        Returns:
            A tensor of the targets' shape. A batch's loss is `(weights * losses).sum() / weights.sum()`.
        """

    def balancing_weights(self, targets: np.ndarray) -> np.ndarray:
        """Weights for the losses, with which rare targets count as much as common ones.

        Args:
            targets: The targets of all of a site's training examples.

        Returns:
            A table in which a target is the index along the first axis.
        """
        raise NotImplementedError

    @abstractmethod
    def predict(self, outputs: "np.ndarray | Tensor") -> Prediction:
        """Turns outputs into predictions.

        Args:
            outputs: The model's outputs, with a row for each example.

        Returns:
            The probabilities, in float64, and the predicted labels.
        """

    def explained(self, outputs: Outputs, choice: "int | Outputs", centred: bool = False) -> Outputs:
        """The scalar score that heatmaps, TCAV and provenance explain. It is differentiable if `outputs` is.

        Args:
            outputs: The model's outputs, with a row for each example, as an array or a tensor.
            choice: The output to explain: one for all examples, or one for each.
            centred: Whether to leave out any shift of all outputs alike that changes no prediction.

        Returns:
            One score for each example.
        """
        return outputs[np.arange(len(outputs)), choice]

    @abstractmethod
    def outcomes(self, classes: Sequence[str]) -> Outcomes:
        """The outcomes that the model can mistake for one another, such as the classes."""

    def cases(self, outputs: np.ndarray, examples: Sequence[Example], classes: Sequence[str]) -> Cases:
        """Pairs the model's outputs with the examples' targets and patients."""
        patients = np.array(patient_numbers(examples), np.int64)
        return self.kind_of_cases(outputs, self.targets(examples, classes), patients, self.decision, self.scale)

    def unanswered(self, examples: Sequence[Example], classes: Sequence[str]) -> Cases:
        """Cases whose outputs are all zero, for code that needs only the examples' targets and patients."""
        return self.cases(np.zeros((len(examples), len(classes))), examples, classes)

    def zero(self, metric: str, classes: Sequence[str]) -> Any:
        """A metric's statistic of no examples."""
        return self.metrics[metric].of(self.unanswered([], classes))


def as_array(outputs: "np.ndarray | Tensor") -> np.ndarray:
    return outputs.astype(float) if isinstance(outputs, np.ndarray) else outputs.detach().cpu().double().numpy()


def logistic(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
