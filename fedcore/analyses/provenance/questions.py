"""Attribution targets: the scores that provenance explains, each a weighted sum of the logits of some inputs."""

from typing import NamedTuple

import numpy as np

from fedcore.models.classifier import ModelConfig


class AttributionTarget(NamedTuple):
    inputs: np.ndarray  # already preprocessed
    coefficients: np.ndarray  # (inputs, all of the model's logits)


def margin(card: ModelConfig, label: int) -> np.ndarray:
    """The coefficients of a class's logit less the mean logit. A shift of all logits alike earns no credit."""
    coefficients = np.full(card.logits, -1 / card.logits)
    coefficients[card.outputs[label]] += 1
    return coefficients


def preference(card: ModelConfig, label: int, over: int) -> np.ndarray:
    """The coefficients of the logit of `label` less the logit of `over`."""
    return margin(card, label) - margin(card, over)
