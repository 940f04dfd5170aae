"""Combines updates of which some may be wrong in any way.

The coordinate median and trimmed mean are Yin et al.'s (2018), and Krum is Blanchard et al.'s (2017). Every site counts
the same, as a faulty one could claim any size.

Divides a round's step among the sites that made it, in the way that its strategy combined them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from operator import attrgetter

import numpy as np

from fedcore.analyses.training.update import Credit, Update, in_proportion, own_change
from fedcore.models.classifier import Weights

Part = Callable[[Update], Weights]
PARTS: list[Part] = [attrgetter(name) for name in ("change", "means", "variances")]


def sites_needed(strategy: str, faulty: int) -> int:
    return 2 * faulty + (3 if strategy == "krum" else 1)


def combined(updates: Sequence[Update], strategy: str, faulty: int) -> Update:
    """As the update of a single example."""
    loss = float(np.median([update.loss / update.examples for update in updates]))
    if strategy == "krum":
        updates = [updates[krum(updates, faulty)]]  # whole, as its statistics fit its weights and no others
    trim = trim_of(strategy, len(updates), faulty)

    def middle(part: Part) -> Weights:
        return {name: trimmed_mean([part(u)[name] / u.examples for u in updates], trim) for name in part(updates[0])}

    change, means, variances = map(middle, PARTS)
    return Update(change=change, means=means, variances=variances, loss=loss, examples=1)


def trim_of(strategy: str, updates: int, faulty: int) -> int:
    """How many values go at each end."""
    return faulty if strategy == "trimmed-mean" else (updates - 1) // 2  # which leaves the median


def is_kept(values: Sequence[np.ndarray], trim: int) -> np.ndarray:
    """For each of the values: does it count in their trimmed mean?"""
    ranks = np.argsort(np.argsort(values, axis=0, kind="stable"), axis=0)
    return (trim <= ranks) & (ranks < len(values) - trim)


def trimmed_mean(values: Sequence[np.ndarray], trim: int) -> np.ndarray:
    return np.asarray(np.sort(values, axis=0)[trim : len(values) - trim].mean(axis=0))


def krum(updates: Sequence[Update], faulty: int) -> int:
    """The update whose n − f − 2 nearest others are nearest.

    Each part is scored against the sites' median score, or a wrong change could hide in the spread of the variances.
    """
    scores = [_krum_scores(updates, part, faulty) for part in PARTS]
    return int(np.argmin(sum(score / max(np.median(score), 1e-30) for score in scores)))


def robustly(before: Weights, updates: Mapping[str, Update], strategy: str, faulty: int) -> Iterator[Credit]:
    """Each weight's change belongs to the sites whose values of it were kept."""
    if strategy == "krum":
        chosen = krum(list(updates.values()), faulty)
        yield from in_proportion(before, updates, {site: index == chosen for index, site in enumerate(updates)})
        return
    own, trim = [own_change(before, update) for update in updates.values()], trim_of(strategy, len(updates), faulty)
    kept = {name: is_kept([change[name] for change in own], trim) for name in own[0]}
    for index, (site, change) in enumerate(zip(updates, own, strict=True)):
        yield Credit(site, change, {name: change[name] * kept[name][index] / (len(own) - 2 * trim) for name in change})


def _krum_scores(updates: Sequence[Update], part: Part, faulty: int) -> np.ndarray:
    distances = np.zeros((len(updates),) * 2)
    for name in part(updates[0]):
        values = [part(update)[name].astype(np.float64) / update.examples for update in updates]
        for one, other in combinations(range(len(updates)), 2):
            distances[one, other] += np.square(values[one] - values[other]).sum()
    return np.sort(distances + distances.T, axis=1)[:, 1 : len(updates) - faulty - 1].sum(axis=1)  # the first is itself
