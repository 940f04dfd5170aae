"""Multi-label classification: an example has any number of labels, and each logit answers for one label alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fedcore.data.manifest import Example
from fedcore.data.targets import labels_in
from fedcore.problems.base import Metric, Outcomes, Prediction, Problem, as_array, logistic
from fedcore.problems.cases import ClassCases
from fedcore.problems.scores import Scores
from fedcore.problems.tallies import LabelStats

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LabelCases(ClassCases):
    """Multi-label cases. A target has a 1 or a 0 for each label, and a prediction is right only if all are."""

    @cached_property
    def probabilities(self) -> np.ndarray:
        return logistic(self.logits / self.decision.temperature)

    @property
    def is_positive(self) -> np.ndarray:
        return self.labels > 0

    @property
    def is_called(self) -> np.ndarray:
        return self.decision.calls(self.probabilities)

    def losses(self, temperature: float) -> tuple[float, float]:
        logits = self.logits / temperature
        if_absent, if_present = np.logaddexp(0, logits), np.logaddexp(0, -logits)
        against_labels = np.where(self.is_positive, if_present, if_absent)
        return against_labels.mean(axis=1).sum(), (if_present + if_absent).mean(axis=1).sum() / 2

    def claims(self) -> tuple[np.ndarray, np.ndarray]:
        return self.probabilities.ravel(), self.is_positive.ravel()

    def tally(self) -> LabelStats:
        confusions = np.zeros((labels := self.logits.shape[1], 2, 2), np.int64)
        np.add.at(confusions, (np.arange(labels), 1 * self.is_positive, 1 * self.is_called), 1)
        loss, _ = self.losses(self.decision.temperature)
        return LabelStats(confusions=confusions, right=self.is_right.sum(), loss=loss)

    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        absences = 2 * np.arange(self.logits.shape[1])
        return absences + self.is_positive, absences + self.is_called

    def strata(self) -> np.ndarray:
        """A stratum for each label, of the examples that have only that label, and one of those that have none."""
        counts = self.is_positive.sum(axis=1, keepdims=True)
        return np.hstack([self.is_positive & (counts == 1), counts == 0])

    def _rated(self, positive: int | None) -> list[int]:
        return list(range(self.logits.shape[1]))


class Multilabel(Problem):
    """A sigmoid and binary cross-entropy for each label.

    By default the loss chooses the best round, as F1 at one threshold is too coarse for that.
    """

    selects_by = ("loss", "auroc", "macroF1", "weightedF1", "accuracy")
    kind_of_cases = LabelCases

    @property
    def metrics(self) -> Mapping[str, Metric[Any]]:
        return {
            "validation": Metric(LabelCases.tally, LabelStats.metrics),
            "test": Metric(Scores.of, lambda total: total.tally.metrics()),
        }

    def targets(self, examples: Sequence[Example], classes: Sequence[str]) -> np.ndarray:
        """A 1 or a 0 for each label.

        The whole label is tried as a name too. A site whose examples each have one label reads them as classes, and a
        class's name may contain the "|" that separates labels.
        """
        labels = ({example.label, *labels_in(example.label, "multilabel")} for example in examples)
        return np.array([[name in own for name in classes] for own in labels], np.float32).reshape(-1, len(classes))

    def loss(
        self, outputs: "Tensor", targets: "Tensor", focal_gamma: float = 0.0, label_smoothing: float = 0.0
    ) -> "Tensor":
        return binary_loss(outputs, targets, focal_gamma, label_smoothing)

    def balancing_weights(self, targets: np.ndarray) -> np.ndarray:
        """For each label, the inverse frequency of lacking it and of having it."""
        return len(targets) / np.stack([(1 - targets).sum(axis=0), targets.sum(axis=0)]).clip(min=1)

    def predict(self, outputs: "np.ndarray | Tensor") -> Prediction:
        """Each label's probability, and the label to explain: the most probable predicted one, or else of all."""
        probabilities = logistic(as_array(outputs) / self.decision.temperature)
        return Prediction(probabilities, (probabilities + self.decision.calls(probabilities)).argmax(axis=1))

    def outcomes(self, classes: Sequence[str]) -> Outcomes:
        names = [one for name in classes for one in (f"not {name}", name)]
        return Outcomes(names, np.kron(np.eye(len(classes)), [[0], [1]]))


def binary_loss(logits: "Tensor", targets: "Tensor", focal_gamma: float, label_smoothing: float) -> "Tensor":
    """The cross-entropy of each logit against its 1 or 0."""
    from torch.nn.functional import softplus

    losses = softplus(logits) - logits * (targets * (1 - label_smoothing) + label_smoothing / 2)
    if focal_gamma:
        error = (logits.sigmoid() - targets).abs()
        losses = losses * error.clamp(min=1e-7) ** focal_gamma  # for gamma < 1, the gradient at 0 is infinite
    return losses
