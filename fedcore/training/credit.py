"""Divides a round's step among the sites that made it, in the way that its strategy combined them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fedcore.models.classifier import Weights
from fedcore.training import robust
from fedcore.training.fedavg import Update


class Credit(NamedTuple):
    site: str
    update: Weights  # from the global weights to the site's own
    step: Weights  # its part in their change, once any momentum has run out


def in_proportion(
    before: Weights,
    updates: Mapping[str, Update],
    shares: Mapping[str, float],
    gain: float | Weights = 1,
    whole: float | None = None,
) -> Iterator[Credit]:
    """For a mean, weighted by `shares` of a `whole`, which the hub's optimiser multiplies by `gain`.

    Statistics bypass that.
    """
    for site, update in updates.items():
        own, share = _own(before, update), shares[site] / (whole or sum(shares.values()))
        gains = gain if isinstance(gain, dict) else dict.fromkeys(update.change, gain)
        yield Credit(site, own, {name: share * gains.get(name, 1) * change for name, change in own.items()})


def robustly(before: Weights, updates: Mapping[str, Update], strategy: str, faulty: int) -> Iterator[Credit]:
    """Each weight's change belongs to the sites whose values of it were kept."""
    if strategy == "krum":
        chosen = robust.krum(list(updates.values()), faulty)
        yield from in_proportion(before, updates, {site: index == chosen for index, site in enumerate(updates)})
        return
    own, trim = [_own(before, update) for update in updates.values()], robust.trim_of(strategy, len(updates), faulty)
    kept = {name: robust.is_kept([change[name] for change in own], trim) for name in own[0]}
    for index, (site, change) in enumerate(zip(updates, own, strict=True)):
        yield Credit(site, change, {name: change[name] * kept[name][index] / (len(own) - 2 * trim) for name in change})


def _own(before: Weights, update: Update) -> Weights:
    return update.mean_change() | {
        name: np.asarray(summed / update.examples - before[name]) for name, summed in update.statistics.items()
    }
