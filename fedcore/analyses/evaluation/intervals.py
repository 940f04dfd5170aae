"""95% confidence intervals with the patient as the unit, from summed counts.

Each is the usual interval for independent examples, at the effective sample size: the examples over the design effect.
Where that effect is estimated, Student's t on the patients replaces the normal quantile (Korn and Graubard 1998).
"""

import math
from typing import NamedTuple

import numpy as np

from fedcore.problems import ranking
from fedcore.problems.multiclass import f1_scores
from fedcore.problems.patients import Moments

Z = 1.959964
RESAMPLES = 2000
MAX_DRAWN_CELLS = 2**20  # at a time, which bounds the bootstrap's memory


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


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
    hits, trials, hits_squared, hits_by_trials, trials_squared, patients = map(float, moments)
    if trials_squared <= trials:
        return trials
    if patients < 2 or not 0 < hits < trials:  # nothing shows the correlation, so it is taken to be complete
        return trials**2 / trials_squared
    share = hits / trials
    variance = (hits_squared - 2 * share * hits_by_trials + share**2 * trials_squared) / trials**2
    effect = max(1, variance * trials / (share * (1 - share)))
    return max(trials / (effect * small_sample_factor(patients)), 1)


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
    if not 0 < area < 1:
        return Estimate(area, *_widened(patients, area, area))
    variance = sum(
        np.average((values - area) ** 2, weights=side) / (side.sum() - 1)
        for values, side in zip(ranking.placements(counts), counts.T, strict=True)
    )
    factor = math.exp(min(50, Z * math.sqrt(effect * variance) / (area * (1 - area))))  # of the odds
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
    """Widens an interval that has collapsed for lack of errors: faultless trials prove only Wilson's lower bound."""
    provable = trials / (trials + Z**2)
    return float(np.clip(low, 0, provable)), float(np.clip(high, 1 - provable, 1))
