"""Federated averaging (McMahan et al. 2017): w += Σ n·Δ / Σ n."""

from typing import Annotated, Self

import numpy as np

from fedcore.bus.values import Value
from fedcore.federation.sums import Bounds
from fedcore.models.classifier import Weights


class Update(Value):
    """Each part is already weighted by the number of examples, so updates add up."""

    change: Weights  # float tensors only: a counter such as BatchNorm's has no meaningful average
    loss: Annotated[float, Bounds(low=0)]
    examples: Annotated[int, Bounds(low=1)]

    @classmethod
    def between(cls, before: Weights, after: Weights, examples: int, loss: float) -> Self:
        change = {name: np.asarray(examples * (after[name] - before[name])) for name in _floats(before)}
        return cls(change=change, loss=examples * loss, examples=examples)

    @classmethod
    def zero(cls, weights: Weights) -> Self:
        return cls(
            change={name: np.zeros(weights[name].shape, weights[name].dtype) for name in _floats(weights)},
            loss=0,
            examples=0,
        )


def averaged(weights: Weights, total: Update) -> Weights:
    moved = {name: np.asarray(weights[name] + change / total.examples) for name, change in total.change.items()}
    # Rounding in w + (v - w) can take a variance that fell to nothing just below it.
    variances = {name: np.maximum(moved[name], 0) for name in moved if name.endswith("running_var")}
    return {**weights, **moved, **variances}


def _floats(weights: Weights) -> list[str]:
    return [name for name, array in weights.items() if array.dtype.kind == "f"]
