"""Deep images, which have over 8 bits and no window of their own, and the intensity scale that maps them to 8 bits."""

from typing import NamedTuple, Self

import numpy as np
from pydantic import FiniteFloat, model_validator

from fedcore.core.values import Value

CLIPPED = 0.005  # the share of an image's pixels that its robust range leaves out at each end
COLOUR_DEPTHS = (8, 10, 12, 14, 16)  # the bits that cameras use of a 16-bit sample


class IntensityScale(Value):
    """The values that become black and white, in the images' own units, such as Hounsfield units."""

    low: FiniteFloat
    high: FiniteFloat

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self


class DeepImage(NamedTuple):
    """An image in its own units, before an intensity scale maps it to 8 bits."""

    values: np.ndarray  # (height, width) or (height, width, 3)
    is_inverted: bool = False  # is the lowest value white?
    padding: np.ndarray | None = None  # (height, width): the pixels that are no part of the image
    opacity: np.ndarray | None = None  # (height, width), from 0 to 1
    full_scale: int | None = None  # the greatest value that its file could hold, where the least is 0

    def as_rgb(self, scale: IntensityScale | None = None) -> np.ndarray:
        """(height, width, 3) bytes. Padding and NaN are black, and transparent areas white."""
        levels = self._between(scale.low, scale.high) if scale else self._on_its_own_scale()
        levels = np.atleast_3d(255 - levels if self.is_inverted else levels)
        if self.padding is not None:
            levels[self.padding] = 0
        if self.opacity is not None:
            levels = np.rint(255 + (levels - 255) * self.opacity[..., None])
        return levels.astype(np.uint8).repeat(3 // levels.shape[2], axis=2)

    def robust_range(self) -> tuple[float, float] | None:
        """Its darkest and lightest values but for outliers, or None if it is blank.

        The light end is taken among the pixels above the dark end, so that a small object on a large background counts.
        """
        if not (values := self._measured()).size:
            return None
        low = np.quantile(values, CLIPPED, method="higher")
        if not (lighter := values[values > low]).size:
            return None
        return float(low), float(np.quantile(lighter, 1 - CLIPPED, method="lower"))

    def _between(self, low: float, high: float) -> np.ndarray:
        values = np.nan_to_num(self.values.astype(np.float64), copy=False, nan=low).clip(low, high)
        return np.rint((values - low) * 255 / (high - low or 1))

    def _on_its_own_scale(self) -> np.ndarray:
        """Its levels from 0 to 255 where there is no shared scale.

        A 16-bit picture with colour or alpha keeps the top 8 of the bits that it uses. Any other is stretched from its
        darkest to its lightest value. A flat image cannot be stretched, so it takes its place in the full scale.
        """
        if self.values.dtype == np.uint16 and (self.values.ndim == 3 or self.opacity is not None):
            depth = next(bits for bits in COLOUR_DEPTHS if self.values.max() < 2**bits)
            return (self.values >> (depth - 8)).astype(np.float64)
        values = self._measured()
        low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
        return self._between(0, self.full_scale) if low == high and self.full_scale else self._between(low, high)

    def _measured(self) -> np.ndarray:
        values = self.values if self.padding is None else self.values[~self.padding]
        return values[np.isfinite(values)]
