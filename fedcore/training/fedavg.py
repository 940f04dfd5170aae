"""Federated averaging (McMahan et al. 2017): w += Σ n·Δ / Σ n."""

from typing import Annotated, Self

import numpy as np

from fedcore.bus.values import Value
from fedcore.federation.sums import Bounds
from fedcore.models.classifier import Weights


class Update(Value):
    """Each part is already weighted by the number of examples, so updates add up.

    A counter such as BatchNorm's has no meaningful average, and is left out. BatchNorm's statistics are sent whole and
    not as changes: a mean of variances is a variance, however stale its parts are and whatever the server's step is.
    """

    change: Weights
    means: Weights
    variances: Annotated[Weights, Bounds(low=0)]
    loss: Annotated[float, Bounds(low=0)]
    examples: Annotated[float, Bounds(low=1)]

    @classmethod
    def between(cls, before: Weights, after: Weights, examples: int, loss: float) -> Self:
        parameters, means, variances = _names(before)
        return cls(
            change={name: np.asarray(examples * (after[name] - before[name])) for name in parameters},
            means={name: examples * after[name] for name in means},
            variances={name: examples * after[name] for name in variances},
            loss=examples * loss,
            examples=examples,
        )

    @classmethod
    def zero(cls, weights: Weights) -> Self:
        change, means, variances = (
            {name: np.zeros(weights[name].shape, weights[name].dtype) for name in names} for names in _names(weights)
        )
        return cls(change=change, means=means, variances=variances, loss=0.0, examples=0.0)


def averaged(weights: Weights, total: Update) -> Weights:
    return stepped(weights, total, total.examples)


def stepped(weights: Weights, total: Update, divisor: float) -> Weights:
    moved = {name: np.asarray(weights[name] + change / divisor) for name, change in total.change.items()}
    statistics = {name: summed / total.examples for name, summed in (total.means | total.variances).items()}
    return weights | moved | statistics


def _names(weights: Weights) -> tuple[list[str], list[str], list[str]]:
    floats = [name for name, array in weights.items() if array.dtype.kind == "f"]
    means, variances = ([name for name in floats if name.endswith(end)] for end in ("running_mean", "running_var"))
    return [name for name in floats if not name.endswith(("running_mean", "running_var"))], means, variances
