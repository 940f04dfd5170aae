"""The mathematics of fitting a `Decision` on validation data, from sums: a temperature, and quantiles of scores."""

import math

import numpy as np

from fedcore.problems.cases import Cases, ClassCases

TEMPERATURES = 2.0 ** np.linspace(-4, 6, 41)
ROUNDING = 1e-5  # a tolerance above a secure sum's rounding error, and below an example's weight


def losses_by_temperature(cases: ClassCases) -> np.ndarray:
    """The summed cross-entropy at each of the `TEMPERATURES`: against the labels, and against uniform targets."""
    return np.transpose([cases.losses(temperature) for temperature in TEMPERATURES])


def best_temperature(losses: np.ndarray, patients: int) -> float:
    """The temperature with the least loss, for temperature scaling (Guo et al. 2017).

    The labels are smoothed as in Platt's (1999) method. Otherwise validation data without a mistake would drive the
    temperature to 0.
    """
    from scipy.interpolate import CubicSpline

    smoothing, places = 1 / (patients + 2), np.log(TEMPERATURES)
    finer = np.linspace(places[0], places[-1], 100 * len(places))
    loss = CubicSpline(places, (1 - smoothing) * losses[0] + smoothing * losses[1])(finer)
    return float(np.exp(finer[loss.argmin()])) if np.ptp(loss) > ROUNDING else 1.0


def patient_weights(cases: Cases) -> np.ndarray:
    """Weights with which each patient counts once."""
    _, places, sizes = np.unique(cases.patients, return_inverse=True, return_counts=True)
    return 1 / sizes[places]


def misses_allowed(sensitivity: float, positives: int) -> int:
    """How many of the positives a threshold may miss, and still reach the sensitivity."""
    return positives - math.ceil(sensitivity * positives - 1e-9)


def weight_outside_sets(coverage: float, patients: int) -> float:
    """The weight of validation examples whose sets may miss their class. Below 0, the patients are too few.

    This is hierarchical conformal prediction (Lee, Barber and Willett 2023): a new patient counts as one more whose
    sets all miss. With one example for each patient it is the usual split conformal method.
    """
    return (1 - coverage) * (patients + 1) - 1 + ROUNDING


def patients_needed(coverage: float) -> int:
    """The fewest validation patients with which conformal prediction can reach this coverage."""
    return math.ceil((1 - ROUNDING) / (1 - coverage) - 1)
