"""Multiclass classification: each example has exactly one class, and the model gives a logit for each class."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedcore.data.manifest import Example
from fedcore.problems.base import Metric, Outcomes, Outputs, Prediction, Problem, as_array
from fedcore.problems.cases import Cases, ClassCases
from fedcore.problems.scores import Scores
from fedcore.problems.tallies import ConfusionStats, ValidationMetrics
from fedcore.spec.train import SelectBy

if TYPE_CHECKING:
    from torch import Tensor


class Multiclass(Problem):
    """Softmax and cross-entropy, optionally with label smoothing and the focal factor (Lin et al. 2017)."""

    selects_by: ClassVar[tuple[SelectBy, ...]] = ("macroF1", "weightedF1", "accuracy", "auroc", "loss")
    kind_of_cases: ClassVar[type[Cases]] = ClassCases

    @property
    def metrics(self) -> Mapping[str, Metric[Any]]:
        return {
            "validation": Metric(ClassCases.tally, self._figures),
            "test": Metric(Scores.of, lambda total: self._figures(total.tally)),
        }

    def targets(self, examples: Sequence[Example], classes: Sequence[str]) -> np.ndarray:
        index = {name: position for position, name in enumerate(classes)}
        return np.array([index[example.label] for example in examples], np.int64)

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
        """The inverse frequency of each class."""
        return len(targets) / np.bincount(targets).clip(min=1)

    def predict(self, outputs: "np.ndarray | Tensor") -> Prediction:
        probabilities = self.decision.softmax(as_array(outputs))
        return Prediction(probabilities, self.decision.labels(probabilities))

    def explained(self, outputs: Outputs, choice: "int | Outputs", centred: bool = False) -> Outputs:
        """The class's logit. When centred it is the margin: that logit less the mean logit."""
        logits = super().explained(outputs, choice)
        return logits - outputs.mean(1) if centred else logits

    def outcomes(self, classes: Sequence[str]) -> Outcomes:
        return Outcomes(list(classes), np.eye(len(classes)))

    def _figures(self, total: ConfusionStats) -> ValidationMetrics:
        return total.metrics()
