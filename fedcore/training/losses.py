"""Cross-entropy, with class weights, label smoothing and the focal factor (Lin et al. 2017) as options."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy


@dataclass(frozen=True)
class Criterion:
    class_weights: Tensor
    gamma: float = 0.0
    smoothing: float = 0.0

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = cross_entropy(logits, labels, reduction="none", label_smoothing=self.smoothing)
        if self.gamma:
            doubt = 1 - logits.softmax(dim=1).gather(1, labels[:, None])[:, 0]
            losses = losses * doubt.clamp(min=1e-7) ** self.gamma  # below 1, the power has no slope at 0
        weights = self.class_weights[labels]
        return (weights * losses).sum() / weights.sum()


def inverse_frequencies(labels: np.ndarray, classes: int) -> np.ndarray:
    return len(labels) / np.bincount(labels, minlength=classes).clip(min=1)
