"""95% confidence intervals with the patient as the unit, from summed counts.

Each is the usual interval for independent examples, at the effective sample size: the examples over the design effect.
Where that effect is estimated, Student's t on the patients replaces the normal quantile (Korn and Graubard 1998).
"""

import math
from statistics import fmean
from typing import NamedTuple

import numpy as np

from fedcore.problems import ranking
from fedcore.problems.patients import Moments
from fedcore.problems.tallies import f1_scores

Z = 1.959964
RESAMPLES = 2000
MAX_DRAWN_CELLS = 2**20  # at a time, which bounds the bootstrap's memory


class Estimate(NamedTuple):
    """A figure, with the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def has_width(self) -> bool:
        """Whether the interval is worth showing. One of no width only means that too few patients showed no spread."""
        return self.high - self.low > 1e-6 * abs(self.value)


def wilson(hits: float, trials: float) -> Estimate | None:
    """Wilson's (1927) interval, which stays inside 0 to 1 and does not vanish at either end."""
    if not trials:
        return None
    centre = (hits + Z**2 / 2) / (trials + Z**2)
    half_width = Z * math.sqrt(hits / trials * (trials - hits) + Z**2 / 4) / (trials + Z**2)
    return Estimate(hits / trials, max(0, centre - half_width), min(1, centre + half_width))


def proportion(moments: Moments) -> Estimate | None:
    """A proportion, with Wilson's interval at its effective number of trials."""
    if not moments.trials:
        return None
    share, trials = min(1, moments.hits / moments.trials), effective_trials(moments)
    found = wilson(share * trials, trials)
    return found and found._replace(value=share)


def effective_trials(moments: Moments) -> float:
    """The number of independent trials that would give the proportion the variance that it has by patient."""
    hits, trials, _, _, trials_squared, patients = map(float, moments)
    if trials_squared <= trials:
        return trials
    if patients < 2 or not 0 < hits < trials:  # nothing shows the correlation, so it is taken to be complete
        return trials**2 / trials_squared
    share = hits / trials
    effect = max(1, variance_by_patient(moments) * trials / (share * (1 - share)))
    return max(trials / (effect * small_sample_factor(patients)), 1)


def variance_by_patient(moments: Moments) -> float:
    """The cluster-robust variance of a proportion or a mean."""
    hits, trials, hits_squared, hits_by_trials, trials_squared, _ = map(float, moments)
    ratio = hits / trials
    return max(0, hits_squared - 2 * ratio * hits_by_trials + ratio**2 * trials_squared) / trials**2


def symmetric(value: float, variance: float, patients: int) -> Estimate:
    """Student's interval, from a variance that was estimated by patient."""
    half_width = Z * math.sqrt(variance * small_sample_factor(patients))
    return Estimate(value, value - half_width, value + half_width)


def on_log_scale(value: float, variance: float, patients: int) -> Estimate:
    """Student's interval on the log scale, for a skewed figure that cannot be negative, such as a mean error."""
    factor = math.exp(min(50, symmetric(0, variance, patients).high / value)) if value > 0 else 1
    return Estimate(value, value / factor, value * factor)


def small_sample_factor(patients: float) -> float:
    """What a variance that was estimated from so few patients must be multiplied by."""
    from scipy.special import stdtrit

    patients = max(2, patients)
    return float(patients / (patients - 1) * (stdtrit(patients - 1, 0.975) / Z) ** 2)


def auroc(counts: np.ndarray, effect: float = 1, patients: int | None = None) -> Estimate | None:
    """The AUROC with DeLong's (1988) interval on the logit scale. `patients` are those of the smaller side."""
    if (area := ranking.auroc(counts)) is None:
        return None
    if (patients := patients or counts.sum(axis=0).min()) < 2 or counts.sum(axis=0).min() < 2:
        return Estimate(area, 0, 1)
    return on_logit_scale(area, effect * _delong_variance(counts), patients)


def mean_auroc(by_class: list[np.ndarray], effect: float, patients: list[int]) -> Estimate | None:
    """The mean AUROC of the classes that have one. `patients` counts each class's smaller side."""
    known = [(counts, size) for counts, size in zip(by_class, patients, strict=True) if counts.any(axis=0).all()]
    if not known:
        return None
    area = fmean(ranking.auroc(counts) or 0 for counts, _ in known)
    variance = sum(_delong_variance(counts) for counts, _ in known) / len(known) ** 2
    balanced = len(known) ** 2 / sum(1 / size for _, size in known)
    return on_logit_scale(area, effect * small_sample_factor(balanced) * variance, balanced)


def _delong_variance(counts: np.ndarray) -> float:
    """DeLong's variance of an AUROC. A side with one example gets 1/12, the variance of a uniform placement."""
    area = ranking.auroc(counts)
    return sum(
        np.average((values - area) ** 2, weights=side) / (side.sum() - 1) if side.sum() > 1 else 1 / 12
        for values, side in zip(ranking.placements(counts), counts.T, strict=True)
    )


def on_logit_scale(area: float, variance: float, patients: float) -> Estimate:
    """An AUROC's interval on the logit scale, `_widened` where the `patients` are too few to prove it."""
    if not 0 < area < 1:
        return Estimate(area, *_widened(patients, area, area))
    factor = math.exp(min(50, Z * math.sqrt(variance) / (area * (1 - area))))  # of the odds
    low, high = (area / (area + (1 - area) * by) for by in (factor, 1 / factor))
    return Estimate(area, *_widened(patients, low, high))


def f1_intervals(confusion: np.ndarray, effects: np.ndarray, patients: np.ndarray) -> dict[str, tuple[float, float]]:
    """Bootstrap intervals of macro and weighted F1, from their design `effects` and each class's `patients`."""
    sizes = [max(1, round(confusion.sum() / max(1, effect))) for effect in effects]
    ends = {size: np.quantile(_bootstrap(confusion, size), [0.025, 0.975], axis=1).T for size in set(sizes)}
    patients = patients[confusion.any(axis=1)].clip(min=1)
    balanced = len(patients) ** 2 / (1 / patients).sum()  # the effective sample size when classes weigh the same
    return {
        "macro_f1": _widened(balanced, *ends[sizes[0]][0]),
        "weighted_f1": _widened(patients.sum(), *ends[sizes[1]][1]),
    }


def _bootstrap(confusion: np.ndarray, size: int) -> np.ndarray:
    """Both F1 scores of resamples of so many examples. Resampling the matrix's cells equals resampling the examples."""
    (rows, columns), images, random = confusion.nonzero(), confusion.sum(), np.random.default_rng(0)
    shares, classes, on_diagonal = confusion[rows, columns] / images, len(confusion), rows == columns

    def by_class(draws: np.ndarray, labels: np.ndarray) -> np.ndarray:
        places = (classes * np.arange(len(draws))[:, None] + labels).ravel()
        return np.bincount(places, draws.ravel(), len(draws) * classes).reshape(-1, classes).astype(np.float32)

    def resample(count: int) -> tuple[np.ndarray, np.ndarray]:
        draws = random.multinomial(size, shares, count)
        correct = by_class(draws[:, on_diagonal], rows[on_diagonal])
        return f1_scores(correct, by_class(draws, rows), by_class(draws, columns))

    step = max(1, MAX_DRAWN_CELLS // max(len(rows), classes))
    return np.hstack([resample(min(step, RESAMPLES - done)) for done in range(0, RESAMPLES, step)])


def _widened(trials: float, low: float, high: float) -> tuple[float, float]:
    """Widens an interval that is too narrow for lack of errors. So many flawless trials prove only Wilson's bound."""
    provable = trials / (trials + Z**2)
    return float(np.clip(low, 0, provable)), float(np.clip(high, 1 - provable, 1))
