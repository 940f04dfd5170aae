"""The errors of predicted numbers or grades, as sums by patient from which their figures and variances follow.

Each figure is a smooth function of a few totals. So its variance by patient follows by the delta method from the sums
of the products of each patient's own totals.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.problems.patients import by_patient

COARSE = 2.0**20  # fourth powers overflow a secure sum's floats, so whole multiples of this are sent as integers
STEP = 1e-20j  # of the complex-step derivative, which is exact to rounding


class Totals(NamedTuple):
    """Sums over examples. An error is the predicted number less the true one.

    The fields are complex so that `Residuals.estimate` can differentiate a figure by the complex-step method.
    """

    examples: complex
    absolute_error: complex
    error: complex
    squared_error: complex
    truth: complex
    squared_truth: complex
    truth_by_error: complex

    @property
    def mae(self) -> complex:
        return self.absolute_error / self.examples

    @property
    def bias(self) -> complex:
        return self.error / self.examples

    @property
    def mse(self) -> complex:
        return self.squared_error / self.examples

    @property
    def variance(self) -> complex:
        """The variance of the true numbers, which is the mean squared error of always predicting their mean."""
        return self.squared_truth / self.examples - (self.truth / self.examples) ** 2

    @property
    def mse_by_chance(self) -> complex:
        """The mean squared error if the same predictions were dealt to the examples at random."""
        covariance_with_error = (self.truth_by_error - self.truth * self.bias) / self.examples
        return self.mse + 2 * (self.variance + covariance_with_error)


class Residuals(Value):
    """The outer product of each patient's (1, *`Totals`) with itself, summed over the patients."""

    coarse: Array  # in whole multiples of COARSE
    fine: Array  # the remainder

    @classmethod
    def of(cls, true: np.ndarray, predicted: np.ndarray, patients: np.ndarray) -> Self:
        true, error = true.astype(float), predicted.astype(float) - true
        terms = np.stack([np.ones(len(true)), np.abs(error), error, error**2, true, true**2, true * error], axis=1)
        own = by_patient(terms, patients)
        own = np.column_stack([np.ones(len(own)), own])
        coarse = np.rint((products := own.T @ own) / COARSE).clip(-(2.0**53), 2.0**53)
        return cls(coarse=coarse.astype(np.int64), fine=products - COARSE * coarse)

    @property
    def products(self) -> np.ndarray:
        return COARSE * self.coarse + self.fine

    @property
    def patients(self) -> int:
        return round(self.products[0, 0])

    @property
    def totals(self) -> Totals:
        return Totals(*self.products[0, 1:])

    def estimate(self, figure: Callable[[Totals], complex]) -> tuple[float, float]:
        """A figure and its variance by patient. The figure must stay the same if all the totals are doubled."""
        steps = self.products[0, 1:] + STEP * np.eye(len(Totals._fields))
        gradient = np.array([figure(Totals(*step)).imag for step in steps]) / STEP.imag
        return float(figure(self.totals).real), max(0.0, float(gradient @ self.products[1:, 1:] @ gradient))
