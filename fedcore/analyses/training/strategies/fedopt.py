"""Server optimisers, fed the sites' mean delta Δ: FedAvgM (Hsu et al. 2019) and FedAdam (Reddi et al. 2021)."""

import numpy as np

from fedcore.analyses.training.strategies.base import Moments, Round, StrategyState
from fedcore.analyses.training.strategies.fedavg import FedAvg, ServerStep
from fedcore.models.classifier import Weights
from fedcore.spec.train import BUILT_IN_NEEDS, TrainSpec

BETA_2, TAU = 0.99, 1e-3  # Reddi et al.'s choices


class FedAvgM(FedAvg):
    needs = BUILT_IN_NEEDS["fedavgm"]

    def server_step(self, delta: Weights, round: Round) -> ServerStep:
        rate, beta = round.spec.server_learning_rate, round.spec.server_momentum
        step, moments = momentum_step(round.state.moments, delta, rate, beta)
        return ServerStep(step, StrategyState(moments=moments), gain=rate / (1 - beta))

    def contribution_decay(self, spec: TrainSpec) -> float:
        return spec.server_momentum


class FedAdam(FedAvgM):
    def server_step(self, delta: Weights, round: Round) -> ServerStep:
        rate = round.spec.server_learning_rate
        step, moments = adam_step(round.state.moments, delta, rate, round.spec.server_momentum)
        gain = {name: rate / (np.sqrt(second) + TAU) for name, second in moments.second.items()}  # if v stayed as it is
        return ServerStep(step, StrategyState(moments=moments), gain)


def momentum_step(moments: Moments, deltas: Weights, rate: float, beta: float) -> tuple[Weights, Moments]:
    """v = β·v + Δ, and the step is η·v."""
    first = {name: np.asarray(beta * moments.first.get(name, 0) + delta) for name, delta in deltas.items()}
    return {name: rate * velocity for name, velocity in first.items()}, Moments(first=first)


def adam_step(moments: Moments, deltas: Weights, rate: float, beta: float) -> tuple[Weights, Moments]:
    """m = β₁·m + (1 − β₁)·Δ, v = β₂·v + (1 − β₂)·Δ² from τ², and a step of η·m / (√v + τ), uncorrected for bias."""
    first, second = {}, {}
    for name, delta in deltas.items():
        first[name] = np.asarray(beta * moments.first.get(name, 0) + (1 - beta) * delta)
        second[name] = np.asarray(BETA_2 * moments.second.get(name, TAU**2) + (1 - BETA_2) * delta**2)
    step = {name: rate * first[name] / (np.sqrt(second[name]) + TAU) for name in deltas}
    return step, Moments(first=first, second=second)
