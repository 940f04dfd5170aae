"""Combines updates of which some may be wrong in any way.

The coordinate median and trimmed mean are Yin et al.'s (2018), and Krum is Blanchard et al.'s (2017). Every site counts
the same, as a faulty one could claim any size.
"""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

from fedcore.models.classifier import Weights
from fedcore.training.fedavg import Update


def sites_needed(strategy: str, faulty: int) -> int:
    return 2 * faulty + (3 if strategy == "krum" else 1)


def combined(updates: Sequence[Update], strategy: str, faulty: int) -> Update:
    """As the update of a single example."""
    trim = faulty if strategy == "trimmed-mean" else (len(updates) - 1) // 2  # which leaves the median

    def middle(part: Callable[[Update], Weights]) -> Weights:
        return {name: trimmed_mean([part(u)[name] / u.examples for u in updates], trim) for name in part(updates[0])}

    return Update(
        change=updates[krum(updates, faulty)].mean_change() if strategy == "krum" else middle(lambda u: u.change),
        means=middle(lambda u: u.means),
        variances=middle(lambda u: u.variances),
        loss=float(np.median([update.loss / update.examples for update in updates])),
        examples=1,
    )


def trimmed_mean(values: Sequence[np.ndarray], trim: int) -> np.ndarray:
    return np.asarray(np.sort(values, axis=0)[trim : len(values) - trim].mean(axis=0))


def krum(updates: Sequence[Update], faulty: int) -> int:
    """The update whose n − f − 2 nearest others are nearest."""
    distances = np.zeros((len(updates),) * 2)
    for name in updates[0].change:
        changes = [update.change[name].astype(np.float64) / update.examples for update in updates]
        for one, other in combinations(range(len(updates)), 2):
            distances[one, other] += np.square(changes[one] - changes[other]).sum()
    nearest = np.sort(distances + distances.T, axis=1)[:, 1 : len(updates) - faulty - 1]  # the first is itself
    return int(nearest.sum(axis=1).argmin())
