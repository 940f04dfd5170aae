"""AUROC, average precision and their curves, from histograms of scores that add up across sites.

These metrics depend on the order of the scores, which a bin hides. So the first histogram is coarse, and only the bins
whose hidden order could move a metric by more than `TOLERANCE` are split and counted again.

A score is a whole number below `SCALE` that grows with the probability. Class c's scores are shifted by c × `SCALE`, so
that one ascending array holds the bins of all classes.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

SCALE = 2**40
REACH = 8.0  # scores are evenly spaced in asinh(log-odds), which lies within ±7.4 for any float between 0 and 1
FIRST_EDGES = np.union1d(np.arange(0, SCALE + 1, SCALE // 128), [1, SCALE - 1])  # 0 and 1 have bins of their own
TOLERANCE = 1e-3
MAX_SPLITS = 10  # passes, which are enough to narrow a bin down to one score
GENTLE_SPLITS = 3  # narrow bins disclose more, but one that is still crowded after these passes probably holds ties
MAX_BINS = 2**20  # in one pass
CURVE_POINTS = 100


def score_of(probabilities: np.ndarray) -> np.ndarray:
    """Maps probabilities to whole-number scores, which keep their resolution close to 0 and to 1."""
    with np.errstate(divide="ignore"):
        position = np.arcsinh(np.log(probabilities) - np.log1p(-probabilities))
    return ((position / REACH + 1) * (SCALE / 2)).clip(0, SCALE - 1).astype(np.int64)


def probability_at(score: int) -> float:
    """The lowest probability that has this score."""
    return float(np.exp(-np.logaddexp(0, -np.sinh((score / (SCALE / 2) - 1) * REACH))))


class Bins(NamedTuple):
    """Ascending ranges of scores. Each includes its low end and not its high end."""

    lows: np.ndarray
    highs: np.ndarray

    def weigh(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The total weight of the scores in each bin."""
        order = scores.argsort()
        ascending, below = scores[order], np.concatenate([[0], weights[order].cumsum()])
        return below[ascending.searchsorted(self.highs)] - below[ascending.searchsorted(self.lows)]

    def split(self, parts: np.ndarray) -> "Bins":
        """Splits each bin into its number of equal `parts`, or into single scores if it is too narrow for that."""
        widths = self.highs - self.lows
        parts = np.minimum(parts, widths)
        parent = np.repeat(np.arange(len(parts)), parts)
        place = np.arange(len(parent)) - (parts.cumsum() - parts)[parent]
        return Bins(*(self.lows[parent] + widths[parent] * (place + end) // parts[parent] for end in (0, 1)))


def first_bins(classes: int) -> Bins:
    shifts = SCALE * np.arange(classes)[:, None]
    return Bins((shifts + FIRST_EDGES[:-1]).ravel(), (shifts + FIRST_EDGES[1:]).ravel())


def histogram(bins: Bins, scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """The negatives and positives in each bin, from two arrays of (examples, classes)."""
    shifted = scores + SCALE * np.arange(scores.shape[1])
    sides = (np.sort(shifted[~is_positive]), np.sort(shifted[is_positive]))
    return np.stack([side.searchsorted(bins.highs) - side.searchsorted(bins.lows) for side in sides], axis=1)


@dataclass(frozen=True)
class Ranking:
    """What is known of the scores' order: the bins that hold any, with their negatives and positives."""

    bins: Bins
    counts: np.ndarray  # (bins, negatives and positives)

    @classmethod
    def of(cls, bins: Bins, counts: np.ndarray) -> Self:
        kept = np.flatnonzero(counts.any(axis=1))
        kept = kept[bins.lows[kept].argsort()]
        return cls(Bins(bins.lows[kept], bins.highs[kept]), counts[kept])

    @classmethod
    def exact(cls, scores: np.ndarray, is_positive: np.ndarray) -> Self:
        """The ranking with a bin for each distinct score. Only the site that has the scores can compute it."""
        distinct = np.unique(scores + SCALE * np.arange(scores.shape[1]))
        return cls(bins := Bins(distinct, distinct + 1), histogram(bins, scores, is_positive))

    def of_class(self, label: int) -> "Ranking":
        own, shift = slice(*self.bins.lows.searchsorted([label * SCALE, (label + 1) * SCALE])), label * SCALE
        return Ranking(Bins(self.bins.lows[own] - shift, self.bins.highs[own] - shift), self.counts[own])

    def largest_error(self, classes: int) -> float:
        """A bound on the error that the bins cause in any class's AUROC or average precision."""
        return max(float(_errors(self.of_class(label)).sum(axis=0).max()) for label in range(classes))

    def to_split(self, classes: int, passes: int) -> Bins:
        """The bins to count after so many `passes`. There are none once every metric is within the tolerance."""
        chosen = np.concatenate([_worst(_errors(self.of_class(label))) for label in range(classes)])
        examples = self.counts[chosen].sum(axis=1)
        parts = (examples // 4).clip(2, 64) * 4 ** max(0, passes - GENTLE_SPLITS)
        parts = parts.clip(max=min(1024, max(2, MAX_BINS // max(1, len(parts)))))
        return Bins(self.bins.lows[chosen], self.bins.highs[chosen]).split(parts)

    def refined(self, parts: Bins, counts: np.ndarray) -> "Ranking | None":
        """The ranking with some bins replaced by their parts, or None if those do not add up to the bins."""
        parents, totals = self.bins.lows.searchsorted(parts.lows, "right") - 1, np.zeros_like(self.counts)
        np.add.at(totals, parents, counts)
        if (totals[parents] != self.counts[parents]).any():
            return None
        bins = Bins(*(np.concatenate(ends) for ends in zip(self.bins, parts, strict=True)))
        return Ranking.of(bins, np.concatenate([self.counts - totals, counts]))


def placements(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """DeLong's placement values of a negative and of a positive in each bin: the share of its pairs ranked right."""
    below = (counts.cumsum(axis=0) - counts / 2) / counts.sum(axis=0)
    return 1 - below[:, 1], below[:, 0]


def auroc(counts: np.ndarray) -> float | None:
    """One class's AUROC. Scores that share a bin count as ties."""
    return float(np.average(placements(counts)[1], weights=counts[:, 1])) if counts.any(axis=0).all() else None


def average_precision(counts: np.ndarray) -> float | None:
    """The precision at each positive, averaged without interpolation, as in scikit-learn."""
    if not counts.any(axis=0).all():
        return None
    above = counts[::-1].cumsum(axis=0)
    return float(np.average(above[:, 1] / above.sum(axis=1), weights=counts[::-1, 1]))


def curve(counts: np.ndarray) -> list[tuple[int, int]]:
    """The false and true positives at some falling thresholds, which give both curves. It names no score."""
    above = counts[::-1].cumsum(axis=0)
    along = (above / above[-1]).mean(axis=1)
    shown = np.unique(along.searchsorted(np.linspace(0, 1, CURVE_POINTS)))
    return [(false, true) for false, true in above[shown].tolist()]


def _errors(own: Ranking) -> np.ndarray:
    """The most by which each of a class's bins can move its AUROC and its average precision, as (bins, those two)."""
    if not own.counts.any(axis=0).all():
        return np.zeros((len(own.counts), 2))
    (negatives, positives), (all_negatives, all_positives) = own.counts.T, own.counts.sum(axis=0)
    false, true = own.counts[::-1].cumsum(axis=0)[::-1].T  # at the bin's low end
    tied, best = true / (true + false), true / (true + false - negatives).clip(min=1)
    first = true - positives + 1  # the true positives at the bin's highest positive
    worst = (first / (first + false) + tied) / 2  # precision is concave in the positives that follow it
    errors = np.stack([negatives / all_negatives / 2, np.maximum(best - tied, tied - worst)], axis=1)
    return errors * (positives / all_positives * (own.bins.highs - own.bins.lows > 1))[:, None]


def _worst(errors: np.ndarray) -> np.ndarray:
    """Which bins to split: for each metric beyond `TOLERANCE`, the fewest that leave 70% of it or less in the rest."""
    chosen = np.zeros(len(errors), bool)
    for of_metric in errors.T[errors.sum(axis=0) > TOLERANCE]:
        order = of_metric.argsort(kind="stable")
        chosen[order[of_metric[order].cumsum() > 0.7 * TOLERANCE]] = True
    return chosen
