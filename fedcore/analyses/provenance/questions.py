"""What can be traced: any weighted sum of the logits of some inputs."""

from typing import NamedTuple

import numpy as np

from fedcore.models.classifier import ModelConfig


class Question(NamedTuple):
    inputs: np.ndarray  # as the card prepares them
    factors: np.ndarray  # (inputs, all of the model's logits)


def margin(card: ModelConfig, label: int) -> np.ndarray:
    """The class's logit less the mean logit. What raises every logit alike changes no answer, and so earns nothing."""
    factors = np.full(card.logits, -1 / card.logits)
    factors[card.outputs[label]] += 1
    return factors


def preference(card: ModelConfig, label: int, over: int) -> np.ndarray:
    return margin(card, label) - margin(card, over)
