"""A site's update of the model, how a sum of updates is applied, and each site's contribution to the result."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, NamedTuple, Self

import numpy as np

from fedcore.analyses.training.compression import Compressed
from fedcore.analyses.training.trainable import Trainable
from fedcore.core.values import IfSet, Value
from fedcore.models.classifier import Weights
from fedcore.protocol.sums import Bounds


class Update(Value):
    """A site's reply to `Train`. Each part is already weighted by the number of examples, so updates add up.

    Running statistics are sent whole and not as deltas: a mean of variances is a variance, however stale its parts are
    and whatever the server's step is.
    """

    change: Weights
    means: Weights  # and any other float buffer
    variances: Annotated[Weights, Bounds(low=0)]
    loss: Annotated[float, Bounds(low=0)]
    examples: Annotated[float, Bounds(low=1)]
    compressed: Annotated[Compressed | None, IfSet] = None  # on its way to the hub, in place of `change`
    extras: Annotated[Weights | None, IfSet] = None  # what the strategy's site half adds. They are not weighted.

    @classmethod
    def between(cls, before: Weights, after: Weights, parts: Trainable, examples: int, loss: float) -> Self:
        change = {name: np.asarray(after[name] - before[name]) for name in parts.parameters}
        for array in change.values():
            array *= examples
        return cls._of(change, lambda name: np.asarray(examples * after[name]), parts, examples * loss, examples)

    @classmethod
    def zero(cls, weights: Weights, parts: Trainable) -> Self:
        def zeros(name: str) -> np.ndarray:
            return np.broadcast_to(np.zeros((), weights[name].dtype), weights[name].shape)  # which takes no memory

        return cls._of({name: zeros(name) for name in parts.parameters}, zeros, parts, 0, 0)

    @classmethod
    def _of(
        cls, change: Weights, statistic: Callable[[str], np.ndarray], parts: Trainable, loss: float, examples: float
    ) -> Self:
        variances = {name: statistic(name) for name in parts.statistics if name.endswith("running_var")}
        means = {name: statistic(name) for name in parts.statistics if name not in variances}
        return cls(change=change, means=means, variances=variances, loss=loss, examples=examples)

    @property
    def statistics(self) -> Weights:
        return self.means | self.variances

    def mean_change(self) -> Weights:
        return {name: delta / self.examples for name, delta in self.change.items()}


def averaged(weights: Weights, total: Update) -> Weights:
    return stepped(weights, total.mean_change(), total)


def stepped(weights: Weights, step: Weights, total: Update) -> Weights:
    """Adds the strategy's `step` to the parameters. The running statistics bypass it, and become the sites' mean."""
    moved = {name: np.asarray(weights[name] + delta) for name, delta in step.items()}
    statistics = {name: np.asarray(summed / total.examples) for name, summed in total.statistics.items()}
    return weights | moved | statistics


class Contribution(NamedTuple):
    """One site's part in a round, from which provenance attributes the model's behaviour to sites."""

    site: str
    update: Weights  # from the global weights to the site's own
    step: Weights  # its share of the global step, including what momentum will apply in later rounds


def in_proportion(
    before: Weights,
    updates: Mapping[str, Update],
    shares: Mapping[str, float],
    gain: float | Weights = 1,
    whole: float | None = None,
) -> Iterator[Contribution]:
    """The contributions to a mean that weights each site by its share of `whole`, by default the sum of `shares`.

    The server optimiser multiplies the parameters' mean by `gain`, and leaves the running statistics alone.
    """
    for site, update in updates.items():
        own, share = local_delta(before, update), shares[site] / (whole or sum(shares.values()))
        gains = gain if isinstance(gain, dict) else dict.fromkeys(update.change, gain)
        yield Contribution(site, own, {name: share * gains.get(name, 1) * delta for name, delta in own.items()})


def local_delta(before: Weights, update: Update) -> Weights:
    return update.mean_change() | {
        name: np.asarray(summed / update.examples - before[name]) for name, summed in update.statistics.items()
    }
