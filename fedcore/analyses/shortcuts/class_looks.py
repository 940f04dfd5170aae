"""The look of one class at one site, such as a tint or a blur that the site's other classes lack.

A site first takes out its camera, which is how its classes usually differ from the same classes at all sites. It then
takes out the class's own look, which is the mean of what is left at the other sites.
"""

from collections.abc import Iterator
from typing import Annotated, NamedTuple, Self

import numpy as np

from fedcore.analyses.confounding.statistics import Looks
from fedcore.core.values import Array, Value
from fedcore.data.looks import COORDINATES, Look, coordinates
from fedcore.protocol.sums import Bounds

MIN_PATIENTS = 10  # in a class, for its mean look
MIN_SIZE, MIN_Z = 1.5, 3.5  # in just visible steps, and in standard errors
# In standard deviations among the other sites. Of four sites, two with a look lie 1.4 from their others, and the three
# beside one with a look lie 0.7 from theirs.
MIN_APART = 1.0


class Gap(NamedTuple):
    """A class's mean coordinates at a site, less those of a middling other class in that site's camera."""

    value: np.ndarray
    variance: np.ndarray


class GapSums(Value):
    sites: Annotated[Array, Bounds(0, 1)]  # (classes,): that have a gap
    sums: Array  # (classes, coordinates)
    squares: Annotated[Array, Bounds(low=0)]

    @classmethod
    def of(cls, gaps: dict[int, Gap], classes: int) -> Self:
        sites, sums = np.zeros(classes, np.int64), np.zeros((classes, COORDINATES))
        for label, gap in gaps.items():
            sites[label], sums[label] = 1, gap.value
        return cls(sites=sites, sums=sums, squares=sums**2)


def gaps_at_a_site(by_stratum: list[np.ndarray], pooled: Looks, classes: int) -> dict[int, Gap]:
    """By class. Each stratum has a row of appearance for each patient, and the first strata are the classes."""
    held = {label: coordinates(rows) for label, rows in enumerate(by_stratum) if len(rows) >= MIN_PATIENTS}
    usual, is_known = coordinates(pooled.means), pooled.patients > 0
    offsets = {label: rows.mean(axis=0) - usual[label] for label, rows in held.items()}

    def gap(label: int) -> Gap:
        # From three classes on, the median passes over the one with a cue, so that it casts no shadow on the others.
        camera = np.median([own for other, own in offsets.items() if other != label or len(held) > 2], axis=0)
        middling = np.median(usual[is_known & (np.arange(len(usual)) != label)], axis=0)
        rest = np.concatenate([rows for other, rows in held.items() if other != label])
        inside, outside = (rows.var(axis=0) / len(rows) for rows in (held[label], rest))
        return Gap(held[label].mean(axis=0) - camera - middling, inside + outside)

    return {label: gap(label) for label in held if label < classes and len(held) > 1}


def odd_looks(gaps: dict[int, Gap], total: GapSums) -> Iterator[tuple[int, Look, bool]]:
    """The classes that stand out more here than elsewhere, with their looks and whether other sites have them."""
    for label, own in gaps.items():
        others = int(total.sites[label]) - 1
        usual = (total.sums[label] - own.value) / max(1, others)
        spread = np.sqrt(((total.squares[label] - own.value**2) / max(1, others) - usual**2).clip(min=0))
        change, error = own.value - usual, np.sqrt(own.variance * (1 + (others and 1 / others)))
        margins = np.abs(change) / np.maximum(MIN_Z * error, MIN_APART * spread).clip(min=1e-9)
        if margins[clearest := margins.argmax()] <= 1:
            continue
        # Any other sites with the look pull `usual` towards it. Their spread tells how far the rest really lie.
        change *= 1 + (spread[clearest] / change[clearest]) ** 2
        is_further_out = abs(own.value[clearest]) > abs(own.value[clearest] - change[clearest])
        if is_further_out and (look := Look.of(change)).size >= MIN_SIZE:
            yield label, look, others > 0
