"""A look: how one camera's images differ from other cameras', as an edit that can be made to any image."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from fedcore.core.values import Value
from fedcore.data.appearance import OF_IMAGES, sharpness_of

MAX_LOG_GAIN = 1.5
Shift = Annotated[float, Field(ge=-1, le=1)]
LogGain = Annotated[float, Field(ge=-MAX_LOG_GAIN, le=MAX_LOG_GAIN)]
VISIBLE_SHIFT, VISIBLE_GAIN = 0.02, math.log(1.15)  # the smallest changes that count as visible
COORDINATES = 5
BLUR, MAX_BLURS = 0.7, 8  # one blur's standard deviation in pixels, and how many may follow each other
MIN_COSINE = 0.7  # above which two looks are alike


def coordinates(statistics: np.ndarray) -> np.ndarray:
    """Maps (..., `OF_IMAGES`) to the numbers that a look adds to: three of colour, and the logs of its two gains."""
    named = dict(zip(OF_IMAGES, np.moveaxis(statistics, -1, 0), strict=True))
    contrast, sharpness = (np.log(np.maximum(named[name], 1e-4)) for name in ("contrast", "sharpness"))
    return np.stack([named["brightness"], named["redness"], named["blueness"], contrast, sharpness - contrast], axis=-1)


def _sharpened(pixels: np.ndarray, gain: float) -> np.ndarray:
    """The image with `gain` times its sharpness. How much blurring that takes depends on how fine its details are."""
    from scipy.ndimage import gaussian_filter

    wanted = gain * (own := sharpness_of(pixels.mean(axis=2)))
    for _ in range(MAX_BLURS):
        smooth = gaussian_filter(pixels, (BLUR, BLUR, 0))
        if (least := sharpness_of(smooth.mean(axis=2))) <= wanted and least < own:
            return smooth + (wanted - least) / (own - least) * (pixels - smooth)
        pixels, own = smooth, least
    return pixels


class Look(Value):
    """A change of colour, contrast and sharpness."""

    shift: tuple[Shift, Shift, Shift]  # of red, green and blue, which run from 0 to 1
    contrast: LogGain
    detail: LogGain

    @classmethod
    def between(cls, own: np.ndarray, others: np.ndarray) -> Self:
        """The edit that gives images with the mean statistics `others` the statistics `own`. See `appearance`."""
        return cls.of(coordinates(own) - coordinates(others))

    @classmethod
    def of(cls, delta: np.ndarray) -> Self:
        """The edit that moves images by `delta` in their `coordinates`."""
        brightness, redness, blueness, *gains = delta
        green = brightness - (redness + blueness) / 3
        shift = np.clip([green + redness, green, green + blueness], -1, 1)
        contrast, detail = np.clip(gains, -MAX_LOG_GAIN, MAX_LOG_GAIN)
        return cls(shift=tuple(shift.tolist()), contrast=contrast, detail=detail)

    @classmethod
    def mean(cls, looks: list[Self]) -> Self:
        *shift, contrast, detail = np.mean([one.numbers for one in looks], axis=0)
        return cls(shift=tuple(shift), contrast=contrast, detail=detail)

    @property
    def numbers(self) -> list[float]:
        return [*self.shift, self.contrast, self.detail]

    def is_like(self, other: Self) -> bool:
        """Whether the two change an image in nearly the same way, by however much."""
        steps = [VISIBLE_SHIFT] * 3 + [VISIBLE_GAIN] * 2
        own, others = (np.divide(one.numbers, steps) for one in (self, other))
        return bool(own @ others > MIN_COSINE * np.linalg.norm(own) * np.linalg.norm(others))

    @property
    def parts(self) -> list[tuple[float, str]]:
        """Its parts in just visible steps, each with its name. The clearest comes first."""
        red, green, blue = self.shift
        signed = [
            ((red - (green + blue) / 2) / VISIBLE_SHIFT, "redder in colour", "less red in colour"),
            ((blue - green) / VISIBLE_SHIFT, "bluer", "less blue"),
            ((red + green + blue) / 3 / VISIBLE_SHIFT, "brighter", "darker"),
            (self.contrast / VISIBLE_GAIN, "higher in contrast", "lower in contrast"),
            (self.detail / VISIBLE_GAIN, "sharper", "less sharp"),
        ]
        return sorted(((abs(size), more if size > 0 else less) for size, more, less in signed), reverse=True)

    @property
    def size(self) -> float:
        """The size of its clearest part, in just visible steps."""
        return self.parts[0][0]

    def in_words(self) -> str:
        """Its visible parts, such as "redder in colour and less sharp"."""
        return " and ".join(name for size, name in self.parts[:2] if size >= 1) or "faintly different"

    def applied(self, image: np.ndarray, strength: float = 1) -> np.ndarray:
        """Edits (height, width, 3) bytes. A strength of −1 takes the look away."""
        pixels = _sharpened(image.astype(np.float32), math.exp(strength * self.detail))
        mean = pixels.mean(axis=(0, 1))
        pixels = mean + math.exp(strength * self.contrast) * (pixels - mean) + 255 * strength * np.array(self.shift)
        return np.rint(pixels.clip(0, 255)).astype(np.uint8)

    def shams(self) -> list["Look"]:
        """Two control edits of the same size that have none of this look in them.

        Their colour shifts are at right angles to this one's, and their gains are the opposite.
        """
        shift = np.array(self.shift)
        aside = np.cross(shift, np.eye(3)[np.abs(shift).argmin()])
        aside = (aside * np.linalg.norm(shift) / (np.linalg.norm(aside) or 1)).clip(-1, 1)
        return [
            Look(shift=tuple((sign * aside).tolist()), contrast=-self.contrast, detail=-self.detail) for sign in (1, -1)
        ]


class SiteLook(Value):
    """The look of sites that have more of a class than the others have, or of that class alone at those sites."""

    sites: list[str]
    label: str
    look: Look
    is_of_class: bool = False
