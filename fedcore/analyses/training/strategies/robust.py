"""Byzantine-robust aggregation, for updates of which some may be wrong in any way.

The coordinate-wise median and trimmed mean are Yin et al.'s (2018), and Krum is Blanchard et al.'s (2017). Every site
has the same weight, as a faulty one could claim any size.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from operator import attrgetter

import numpy as np

from fedcore.analyses.training.strategies.base import FIT, Round, Step, Strategy
from fedcore.analyses.training.update import Contribution, Update, averaged, in_proportion, local_delta
from fedcore.models.classifier import Weights
from fedcore.protocol.federation import Federation
from fedcore.spec.train import BUILT_IN_NEEDS, TrainSpec

Part = Callable[[Update], Weights]
PARTS: list[Part] = [attrgetter(name) for name in ("change", "means", "variances")]


class RobustStrategy(Strategy):
    needs = BUILT_IN_NEEDS["median"]

    async def step(self, fed: Federation, round: Round) -> Step:
        faulty, before = round.spec.faulty_sites, round.weights
        updates = await fed.sampled(round.preferences).collect(FIT, round.task)
        total = await asyncio.to_thread(self.aggregate, list(updates.values()), faulty)
        contributions = self.contributions(before, updates, faulty)
        return Step(averaged(before, total), total.loss / total.examples, round.state, contributions)

    def min_sites(self, spec: TrainSpec) -> int:
        return 2 * spec.faulty_sites + 1

    @abstractmethod
    def aggregate(self, updates: Sequence[Update], faulty: int) -> Update:
        """The robust estimate, as the update of a single example."""

    @abstractmethod
    def contributions(self, before: Weights, updates: Mapping[str, Update], faulty: int) -> Iterator[Contribution]: ...


class TrimmedMean(RobustStrategy):
    def trim(self, updates: int, faulty: int) -> int:
        """How many values are dropped at each end."""
        return faulty

    def aggregate(self, updates: Sequence[Update], faulty: int) -> Update:
        return _trimmed_update(updates, self.trim(len(updates), faulty), _median_loss(updates))

    def contributions(self, before: Weights, updates: Mapping[str, Update], faulty: int) -> Iterator[Contribution]:
        """Each weight's delta belongs to the sites whose values of it were kept."""
        deltas, trim = [local_delta(before, update) for update in updates.values()], self.trim(len(updates), faulty)
        kept = {name: is_kept([delta[name] for delta in deltas], trim) for name in deltas[0]}
        for index, (site, delta) in enumerate(zip(updates, deltas, strict=True)):
            share = {name: delta[name] * kept[name][index] / (len(deltas) - 2 * trim) for name in delta}
            yield Contribution(site, delta, share)


class Median(TrimmedMean):
    def trim(self, updates: int, faulty: int) -> int:
        return (updates - 1) // 2


class Krum(RobustStrategy):
    def min_sites(self, spec: TrainSpec) -> int:
        return 2 * spec.faulty_sites + 3

    def aggregate(self, updates: Sequence[Update], faulty: int) -> Update:
        """The chosen update is taken whole, as its running statistics fit its weights and no others."""
        return _trimmed_update([updates[krum(updates, faulty)]], 0, _median_loss(updates))

    def contributions(self, before: Weights, updates: Mapping[str, Update], faulty: int) -> Iterator[Contribution]:
        chosen = krum(list(updates.values()), faulty)
        yield from in_proportion(before, updates, {site: index == chosen for index, site in enumerate(updates)})


def is_kept(values: Sequence[np.ndarray], trim: int) -> np.ndarray:
    """Whether each of the values counts in their trimmed mean."""
    ranks = np.argsort(np.argsort(values, axis=0, kind="stable"), axis=0)
    return (trim <= ranks) & (ranks < len(values) - trim)


def trimmed_mean(values: Sequence[np.ndarray], trim: int) -> np.ndarray:
    return np.asarray(np.sort(values, axis=0)[trim : len(values) - trim].mean(axis=0))


def krum(updates: Sequence[Update], faulty: int) -> int:
    """The index of the update with the least squared distance to its n − f − 2 nearest neighbours.

    Each part is scored against the sites' median score, or a wrong delta could hide in the spread of the variances.
    """
    scores = [_krum_scores(updates, part, faulty) for part in PARTS]
    return int(np.argmin(sum(score / max(np.median(score), 1e-30) for score in scores)))


def _median_loss(updates: Sequence[Update]) -> float:
    return float(np.median([update.loss / update.examples for update in updates]))


def _trimmed_update(updates: Sequence[Update], trim: int, loss: float) -> Update:
    change, means, variances = (
        {name: trimmed_mean([part(u)[name] / u.examples for u in updates], trim) for name in part(updates[0])}
        for part in PARTS
    )
    return Update(change=change, means=means, variances=variances, loss=loss, examples=1)


def _krum_scores(updates: Sequence[Update], part: Part, faulty: int) -> np.ndarray:
    distances = np.zeros((len(updates),) * 2)
    for name in part(updates[0]):
        values = [part(update)[name].astype(np.float64) / update.examples for update in updates]
        for one, other in combinations(range(len(updates)), 2):
            distances[one, other] += np.square(values[one] - values[other]).sum()
    return np.sort(distances + distances.T, axis=1)[:, 1 : len(updates) - faulty - 1].sum(axis=1)  # the first is itself
