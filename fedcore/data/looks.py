"""A look: how one camera's images differ from other cameras', as an edit that can be made to any image."""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from fedcore.core.values import Value
from fedcore.data.appearance import OF_IMAGES

MAX_LOG_GAIN = 1.5
Shift = Annotated[float, Field(ge=-1, le=1)]
LogGain = Annotated[float, Field(ge=-MAX_LOG_GAIN, le=MAX_LOG_GAIN)]
OVERSHOOT = 0.25  # of a look, by which a random edit may go beyond either camera


class Look(Value):
    shift: tuple[Shift, Shift, Shift]  # of red, green and blue, which run from 0 to 1
    contrast: LogGain
    detail: LogGain

    @classmethod
    def between(cls, own: np.ndarray, others: np.ndarray) -> Self:
        """The edit that gives images with the mean statistics `others` the statistics `own`. See `appearance`."""
        change = dict(zip(OF_IMAGES, own - others, strict=True))
        green = change["brightness"] - (change["redness"] + change["blueness"]) / 3
        shift = np.clip([green + change["redness"], green, green + change["blueness"]], -1, 1)
        contrast, sharpness = (
            math.log(max(own[at], 1e-4) / max(others[at], 1e-4))
            for at in map(OF_IMAGES.index, ("contrast", "sharpness"))
        )
        gains = np.clip([contrast, sharpness - contrast], -MAX_LOG_GAIN, MAX_LOG_GAIN)
        return cls(shift=tuple(shift.tolist()), contrast=gains[0], detail=gains[1])

    def applied(self, image: np.ndarray, strength: float = 1) -> np.ndarray:
        """Edits (height, width, 3) bytes. A strength of −1 takes the look away."""
        from scipy.ndimage import uniform_filter

        pixels = image.astype(np.float32)
        smooth, mean = uniform_filter(pixels, (3, 3, 1)), pixels.mean(axis=(0, 1))
        pixels = smooth + math.exp(strength * self.detail) * (pixels - smooth)
        pixels = mean + math.exp(strength * self.contrast) * (pixels - mean) + 255 * strength * np.array(self.shift)
        return np.rint(pixels.clip(0, 255)).astype(np.uint8)

    def shams(self) -> list["Look"]:
        """Two edits of the same size with none of this one in them: colours at right angles, and the opposite gains."""
        shift = np.array(self.shift)
        aside = np.cross(shift, np.eye(3)[np.abs(shift).argmin()])
        aside = (aside * np.linalg.norm(shift) / (np.linalg.norm(aside) or 1)).clip(-1, 1)
        return [
            Look(shift=tuple((sign * aside).tolist()), contrast=-self.contrast, detail=-self.detail) for sign in (1, -1)
        ]


class SiteLook(Value):
    """The look of a site that has more of a class than the others have."""

    site: str
    label: str
    look: Look


def randomised(images: np.ndarray, looks: Sequence[SiteLook], site: str, random: np.random.Generator) -> np.ndarray:
    """Gives each image a random amount of one of the looks, drawn alike at the site that has it and at the others."""
    picks = random.integers(len(looks), size=len(images))
    amounts = random.uniform(-OVERSHOOT, 1 + OVERSHOOT, len(images))
    return np.stack(
        [
            looks[pick].look.applied(image, amount - (looks[pick].site == site))
            for image, pick, amount in zip(images, picks, amounts, strict=True)
        ]
    )
