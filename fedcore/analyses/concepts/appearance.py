"""A concept's appearance: the measured size, position, colour and dark lines of its typical segments.

It is used to check a concept's name, and to describe a concept that has none. Coordinates run from -1 to 1 across the
image.
"""

import colorsys
from typing import Annotated, ClassVar, NamedTuple

import numpy as np

from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.core.values import Array, Value
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS
from fedcore.protocol.tasks import Task, task

MEASURED = 10  # segments of each concept at each site, which is as many as a gallery has
UNLIT = 0.08  # pixels darker than this are background, such as the black around a retina or a chest
STRAND_WIDTH, STRAND_DEPTH = 1 / 200, 0.015  # as a share of the image's side, and as a curvature of its lightness
MAX_COLOUR_VARIANCE = 0.03  # if the segments' colours vary more than this, their mean colour describes none of them
# Each colour's name, by the largest hue in degrees that it covers.
HUES = {20: "red", 45: "orange", 70: "yellow", 170: "green", 255: "blue", 320: "purple", 360: "red"}


class Appearance(NamedTuple):
    area: float  # as a share of the image
    rim: float  # the mean of max(|x|, |y|), which is near 1 along any edge
    corner: float  # the mean of min(|x|, |y|), which is near 1 only in the corners
    side: float  # the mean of |x|
    down: float  # the mean of y
    spread: float  # its pixels' distance from their centre, over that of a disc of the same area
    lightness: float
    contrast: float  # its lightness less the median of the image's lit part
    strands: float  # the share of its pixels that lie on thin dark lines, such as hairs
    red: float
    green: float
    blue: float
    colour_square: float  # the mean over the channels of the squared colour

    @classmethod
    def of(cls, image: np.ndarray, mask: np.ndarray) -> "Appearance":
        y, x = (2 * (places + 0.5) / length - 1 for places, length in zip(np.nonzero(mask), mask.shape, strict=True))
        grey, colour, area = image.mean(axis=2) / 255, image[mask].mean(axis=0) / 255, mask.mean()
        near, far = np.sort(np.abs([x, y]), axis=0).mean(axis=1)
        spread = np.hypot(x.std(), y.std()) / np.sqrt(2 * area / np.pi)
        contrast = colour.mean() - np.median(grey[grey >= min(UNLIT, grey.max())])
        place = far, near, np.abs(x).mean(), y.mean(), spread
        shading = colour.mean(), contrast, _on_strands(grey)[mask].mean()
        return cls(*map(float, (area, *place, *shading, *colour, np.square(colour).mean())))

    def in_words(self) -> str:
        """A description, such as "a small brown area near the centre". What varies between segments is left out."""
        size = "tiny" if self.area < 0.02 else "small" if self.area < 0.1 else "large" if self.area > 0.3 else ""
        words = " ".join(filter(None, [size, self._colour(), "area", self._place()]))
        return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"

    def _colour(self) -> str:
        colour = np.clip([self.red, self.green, self.blue], 0, 1)
        if self.colour_square - np.square(colour).mean() > MAX_COLOUR_VARIANCE:
            return ""
        hue, saturation, value = colorsys.rgb_to_hsv(*colour)
        if value < 0.15:
            return "black"
        if saturation < 0.12:
            return "dark grey" if value < 0.35 else "grey" if value < 0.85 else "white"
        name = next(name for limit, name in HUES.items() if 360 * hue <= limit)
        if name in ("red", "orange") and value < 0.6 and hue < 0.5:
            return "brown"
        return "pink" if name == "red" and saturation < 0.4 else name

    def _place(self) -> str:
        height = "top" if self.down < -0.55 else "bottom" if self.down > 0.55 else ""
        if self.corner > 0.6:
            return f"in a {height} corner" if height else "in a corner"
        if height or self.rim > 0.8:
            return f"at the {height or 'edge'}"
        return "near the centre" if self.rim < 0.4 else ""


def _on_strands(grey: np.ndarray) -> np.ndarray:
    """A mask of thin dark lines: where one eigenvalue of the Hessian is high, and the other is near 0."""
    from scipy.ndimage import gaussian_filter

    sigma = max(1, STRAND_WIDTH * max(grey.shape))
    yy, xy, xx = (sigma**2 * gaussian_filter(grey, sigma, order) for order in ((2, 0), (1, 1), (0, 2)))
    return np.minimum(xx + yy, np.hypot(xx - yy, 2 * xy)) > STRAND_DEPTH


class AppearanceSums(Value):
    sums: Array  # (concepts, the fields of an Appearance)
    segments: Annotated[Array, GROUPS]


@task("MeasureAppearance")
class MeasureAppearance(Task[AppearanceSums]):
    """Measures each concept's typical segments. Only their summed Appearance and their number leave the site."""

    work: ClassVar[str] = "concepts"
    recipe: Recipe
    centres: Centres

    def run(self, site: Site) -> AppearanceSums:
        segments, total = collection_of(site, self.recipe), self.zero()
        concepts = segments.owners(self.centres)
        for rows, image, masks in segments.by_image(np.concatenate(segments.typical_groups(self.centres, MEASURED))):
            np.add.at(total.sums, concepts[rows], [Appearance.of(image, mask) for mask in masks])
            np.add.at(total.segments, concepts[rows], 1)
        return total

    def zero(self) -> AppearanceSums:
        count = len(self.centres)
        return AppearanceSums(sums=np.zeros((count, len(Appearance._fields))), segments=np.zeros(count, np.int64))


async def appearances(fed: Federation, recipe: Recipe, centres: Centres) -> list[Appearance | None]:
    """Each concept's mean Appearance over all sites, or None if no site has a segment of it."""
    total = await fed.sum("appearance", MeasureAppearance(recipe=recipe, centres=centres))
    return [
        Appearance(*sums / count) if count else None for sums, count in zip(total.sums, total.segments, strict=True)
    ]
