"""How far a model's numbers or grades are off, with 95% intervals by patient."""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Self

import numpy as np

from fedcore.analyses.evaluation.intervals import Estimate, on_log_scale, symmetric
from fedcore.core.values import Array, Value
from fedcore.problems.regression import Errors
from fedcore.problems.residuals import Residuals, Totals
from fedcore.problems.tallies import ErrorStats
from fedcore.protocol.sums import Bounds

IN_UNITS = ("mae", "rmse", "bias", "deviation")  # the last is the true values' standard deviation
FIGURES = (*IN_UNITS, "r2", "kappa")
OF_VALUES, OF_GRADES = FIGURES[:-1], ("kappa", "mae")
CONSTANT = 1e-6  # a variance below this is only a secure sum's rounding


class ErrorFigures(Value):
    """The figures of some `Residuals`, in standard units. A site sends these, as the sums could expose a patient."""

    estimates: Array  # (FIGURES, an Estimate)
    is_defined: Annotated[Array, Bounds(0, 1)]

    @classmethod
    def of(cls, residuals: Residuals) -> Self:
        found = dict(_estimates(residuals)) if residuals.patients else {}
        estimates = np.array([found.get(name, (0, 0, 0)) for name in FIGURES], float)
        return cls(estimates=estimates, is_defined=np.array([name in found for name in FIGURES], np.int64))

    def named(self, names: tuple[str, ...], spread: float = 1) -> dict[str, Estimate | None]:
        rows = {name: FIGURES.index(name) for name in names}
        return {
            name: Estimate(*self.estimates[row] * (spread if name in IN_UNITS else 1)) if self.is_defined[row] else None
            for name, row in rows.items()
        }


class ErrorSummary(Value):
    """What a regression's metrics need of `Errors`."""

    tally: ErrorStats
    patients: Annotated[int, Bounds(low=0)]
    figures: ErrorFigures
    coverage: Annotated[Array, Bounds(low=0)]

    @classmethod
    def of(cls, errors: Errors) -> Self:
        figures = ErrorFigures.of(errors.residuals)
        return cls(tally=errors.tally, patients=errors.patients, figures=figures, coverage=errors.coverage)


def _estimates(residuals: Residuals) -> Iterator[tuple[str, Estimate]]:
    """Each figure that is defined. R² and kappa are 1 less a ratio of squared errors, and take its interval."""
    totals, patients = residuals.totals, residuals.patients

    def positive(figure: Callable[[Totals], complex]) -> Estimate:
        value, variance = residuals.estimate(figure)
        return on_log_scale(max(0, value), variance, patients)

    def one_less(ratio: Estimate, floor: float = -math.inf) -> Estimate:
        return Estimate(1 - ratio.value, max(floor, 1 - ratio.high), 1 - ratio.low)

    yield "mae", positive(lambda sums: sums.mae)
    yield "rmse", Estimate(*map(math.sqrt, positive(lambda sums: sums.mse)))
    yield "bias", symmetric(*residuals.estimate(lambda sums: sums.bias), patients)
    yield "deviation", Estimate(*[math.sqrt(max(0, totals.variance.real))] * 3)
    if totals.variance.real > CONSTANT:
        yield "r2", one_less(positive(lambda sums: sums.mse / sums.variance))
    if totals.mse_by_chance.real > CONSTANT:
        yield "kappa", one_less(positive(lambda sums: sums.mse / sums.mse_by_chance), floor=-1)
