"""A region: a pattern in a part of an image, known by its patch tokens, and the edit that pastes it elsewhere."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from PIL import Image

from fedcore.core.values import Array, Value

GRID = 16  # patches along each side of an image
# Hysteresis thresholds, as shares of the best patch's cosine. A patch above FRINGE belongs to the region only if it is
# connected to one above CORE.
CORE, FRINGE = 0.6, 0.4
MAX_AREA = 0.5
# A pixel belongs if its interpolated weight exceeds this. It is low, as a mark's edge often lies in the next patch.
FEATHER = 0.2
# A pasted pixel is opaque if it differs from its surroundings by OPAQUE_FROM levels of 255, or by fewer in a faint
# region. It is transparent below the share CLEAR_BELOW of that difference.
OPAQUE_FROM, CLEAR_BELOW = 30.0, 0.4


class Region(Value):
    """A visual pattern that goes with a class, as a direction among the patch tokens."""

    label: str  # the class that it goes with
    vector: Array  # a unit vector among the centred patch tokens
    centre: Array  # the mean token of all sites
    is_mark: bool = False  # does it tell its class from the others by itself, at some site?
    spares_masks: bool = False  # does it lie outside the masks, so that a paste must not hide what they outline?


def patches_in(cosines: np.ndarray) -> np.ndarray:
    """Which of an image's patches belong to a region, as (GRID, GRID), from each one's cosine to it."""
    from scipy.ndimage import binary_closing, binary_propagation

    grid, least = cosines.reshape(GRID, GRID), np.quantile(cosines, 1 - MAX_AREA)
    core, fringe = (grid >= max(share * grid.max(), least) for share in (CORE, FRINGE))
    padded = np.pad(binary_propagation(core, np.ones((3, 3)), fringe), 1, "edge")
    return binary_closing(padded, np.ones((2, 2)))[1:-1, 1:-1]  # DINOv2 leaves holes in a plain area


def at_size(patches: np.ndarray, side: int) -> np.ndarray:
    """A mask of patches as one of pixels, (side, side, 1)."""
    weights = Image.fromarray(patches.astype(np.float32)).resize((side, side), Image.Resampling.BILINEAR)
    return np.asarray(weights)[..., None] > FEATHER


@dataclass(frozen=True)
class Cutout:
    """A region in one of a site's own images."""

    image: np.ndarray  # (side, side, 3) bytes
    patches: np.ndarray
    opaque_from: float | None = None  # the difference from its surroundings. By default it suits the region.

    def pasted_on(self, target: np.ndarray) -> np.ndarray:
        pasted, matted = Image.fromarray(target), self._matted.resize(target.shape[:2])
        pasted.paste(matted, mask=matted)
        return np.asarray(pasted)

    def shams(self, other: np.ndarray) -> list["Cutout"]:
        """Two controls that paste other pixels into the same patches: from elsewhere in its image, and from `other`.

        The first has the image's class and camera, and is cut out in the same way. The second is pasted whole, so it
        hides at least as much of the target.
        """
        return [self._moved, Cutout(other, self.patches, opaque_from=0)]

    @cached_property
    def _moved(self) -> "Cutout":
        shifts = product((GRID // 4, GRID // 2, -GRID // 4, 0), repeat=2)
        shift = min(shifts, key=lambda shift: (np.roll(self.patches, shift, (0, 1)) & self.patches).sum())
        moved = np.roll(self.image, [step * len(self.image) // GRID for step in shift], (0, 1))
        return Cutout(moved, self.patches, self._threshold)

    @cached_property
    def _matted(self) -> Image.Image:
        """The image with an alpha matte, in which only what stands out from the surroundings is opaque.

        Otherwise a hair would bring a patch of skin with it.
        """
        alpha = at_size(self.patches, len(self.image))[..., 0].astype(float)
        if threshold := self._threshold:
            alpha *= np.interp(self._differences, [CLEAR_BELOW * threshold, threshold], [0, 1])
        return Image.fromarray(np.dstack([self.image, np.rint(255 * alpha).astype(np.uint8)]))

    @cached_property
    def _threshold(self) -> float:
        if self.opaque_from is not None:
            return self.opaque_from
        inside = self._differences[at_size(self.patches, len(self.image))[..., 0]]
        return min(OPAQUE_FROM, float(np.quantile(inside, 0.98)) / 2)

    @cached_property
    def _differences(self) -> np.ndarray:
        """How far each pixel is from a smooth inpainting of the region, in the channel that differs most."""
        from scipy.ndimage import gaussian_filter

        outside, reach = 1.0 - at_size(self.patches, side := len(self.image)), (side / GRID, side / GRID, 0)
        sums, weights = (  # the mean of all that is outside fills what is out of reach
            gaussian_filter(values, reach) + 1e-3 * values.mean(axis=(0, 1))
            for values in (self.image * outside, outside)
        )
        return np.abs(self.image - sums / weights.clip(min=1e-9)).max(axis=2)
