"""Ordinal classification: the classes are grades in an order, and a far miss is worse than a near one.

The model still gives a probability for each class, so all that holds for multiclass models holds for these.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedcore.problems.cases import ClassCases
from fedcore.problems.multiclass import Multiclass
from fedcore.problems.multilabel import binary_loss
from fedcore.problems.tallies import ConfusionStats, ValidationMetrics

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GradeCases(ClassCases):
    are_ordered = True


class Ordinal(Multiclass):
    """A softmax over the grades, with a binary loss at each cut between two grades (Frank and Hall 2001)."""

    selects_by = ("kappa", "mae", *Multiclass.selects_by)
    kind_of_cases = GradeCases

    def loss(
        self, outputs: "Tensor", targets: "Tensor", focal_gamma: float = 0.0, label_smoothing: float = 0.0
    ) -> "Tensor":
        """The mean binary cross-entropy of the cuts. Like cross-entropy, it is lowest at the true probabilities."""
        import torch

        cuts = range(1, outputs.shape[1])
        odds = torch.stack([outputs[:, at:].logsumexp(dim=1) - outputs[:, :at].logsumexp(dim=1) for at in cuts], dim=1)
        is_above = targets[:, None] >= torch.tensor(cuts, device=targets.device)
        return binary_loss(odds, is_above.to(odds.dtype), focal_gamma, label_smoothing).mean(dim=1)

    def _figures(self, total: ConfusionStats) -> ValidationMetrics:
        """Adds the mean error in grades, and Cohen's kappa with quadratic weights."""
        shares, grades = total.confusion / total.examples, np.arange(len(total.confusion))
        distances = np.abs(grades[:, None] - grades)
        by_chance = (np.outer(shares.sum(axis=1), shares.sum(axis=0)) * distances**2).sum()
        kappa = float(1 - (shares * distances**2).sum() / by_chance) if by_chance else None
        return total.metrics().model_copy(update={"kappa": kappa, "mae": float((shares * distances).sum())})
