"""The scale of a regression's target. Training, sums and explanations work in standard units, not in the user's."""

import math
from typing import TYPE_CHECKING, Self, TypeVar

from pydantic import Field

from fedcore.core.values import Value

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

Numbers = TypeVar("Numbers", float, "ndarray", "Tensor")
SPREADS_IN_A_SPAN = 4  # roughly the standard deviations between the 5th and 95th percentiles, rounded outwards


class ValueScale(Value):
    """A rough centre and standard deviation, on which all sites agree."""

    centre: float = Field(0.0, allow_inf_nan=False)
    spread: float = Field(1.0, gt=0, allow_inf_nan=False)
    is_in_the_weights: bool = False  # true for a model from elsewhere, whose output is in the user's units

    @classmethod
    def spanning(cls, low: float, high: float) -> Self:
        return cls(centre=(low + high) / 2, spread=(high - low) / SPREADS_IN_A_SPAN or abs(high) or 1)

    def standard(self, values: Numbers) -> Numbers:
        return (values - self.centre) / self.spread

    def in_units(self, standard: Numbers) -> Numbers:
        return standard * self.spread + self.centre

    def rounded(self, standard: float) -> float:
        """A point of the scale in the value's units, with no more digits than the spread has to show."""
        return round(self.in_units(standard), 1 - math.floor(math.log10(self.spread)))


STANDARD = ValueScale()
