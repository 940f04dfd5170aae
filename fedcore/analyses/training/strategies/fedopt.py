"""The sites' mean change Δ as a server optimiser's gradient: FedAvgM (Hsu et al. 2019), FedAdam (Reddi et al. 2021)."""

import numpy as np
from pydantic import Field

from fedcore.core.values import Value
from fedcore.models.classifier import Weights

BETA_2, TAU = 0.99, 1e-3  # Reddi et al.'s choices


class Moments(Value):
    first: Weights = Field(default_factory=dict)
    second: Weights = Field(default_factory=dict)


def momentum_step(moments: Moments, change: Weights, rate: float, beta: float) -> tuple[Weights, Moments]:
    """v = β·v + Δ, and the step is η·v."""
    first = {name: np.asarray(beta * moments.first.get(name, 0) + delta) for name, delta in change.items()}
    return {name: rate * velocity for name, velocity in first.items()}, Moments(first=first)


def adam_step(moments: Moments, change: Weights, rate: float, beta: float) -> tuple[Weights, Moments]:
    """m = β₁·m + (1 − β₁)·Δ, v = β₂·v + (1 − β₂)·Δ² from τ², and a step of η·m / (√v + τ), uncorrected for bias."""
    first, second = {}, {}
    for name, delta in change.items():
        first[name] = np.asarray(beta * moments.first.get(name, 0) + (1 - beta) * delta)
        second[name] = np.asarray(BETA_2 * moments.second.get(name, TAU**2) + (1 - BETA_2) * delta**2)
    step = {name: rate * first[name] / (np.sqrt(second[name]) + TAU) for name in change}
    return step, Moments(first=first, second=second)


def eventual_gain(moments: Moments, rate: float, beta: float) -> float | Weights:
    """What a round's Δ is multiplied by, over this and all later steps. For FedAdam, if v were to stay as it is."""
    return {name: rate / (np.sqrt(second) + TAU) for name, second in moments.second.items()} or rate / (1 - beta)
