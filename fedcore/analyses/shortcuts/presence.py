"""Where each pattern is present: in which classes, at how many sites, and in which part of the image.

The lesion would pass the test by intervention too. So these sums also give the signs that a pattern is no part of its
class, without which it is never called a shortcut.
"""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import numpy as np

from fedcore.analyses.patches import PRESENT, Patches
from fedcore.analyses.shortcuts.discovery import PatchTask
from fedcore.analyses.shortcuts.mining import LACKS, comparable, contrast, is_mark
from fedcore.core.values import Array, Value
from fedcore.data.regions import GRID, Region, patches_in
from fedcore.models.classifier import Classifier
from fedcore.models.predicting import problem_of
from fedcore.problems.ranking import SCALE
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import task

Sign = Literal["appearance", "site", "frame", "mask"]
Count = Annotated[Array, Bounds(low=0)]
MAX_UNDECIDED = 0.2  # of the sites, which may neither have a mark nor lack it
IN_FRAME, IN_MASK, MIN_PATCHES = 0.75, 0.1, 200  # the first two are shares of a pattern's patches
FRAME = np.pad(np.zeros((GRID - 2, GRID - 2), bool), 1, constant_values=True)


class Links(Value):
    """How each pattern goes with each class within a site. The arrays are (patterns, classes) unless they say."""

    sites: Count  # (classes,): that have enough of the class, and of the others
    having: Count  # of those, the ones at which it marks the class
    lacking: Count
    pairs: Count  # (classes,): of an example of the class and another
    ranked: Count  # of those, the ones in which the first has the pattern more

    @property
    def auroc(self) -> np.ndarray:
        return np.where(self.pairs > 0, self.ranked / self.pairs.clip(min=1), 0.5)


class Covariation(Value):
    """How each pattern goes with the model's score for each class, among examples with the same label."""

    products: Array  # (patterns, classes)
    presence_squares: Count  # (patterns,)
    score_squares: Count  # (classes,)

    @property
    def correlation(self) -> np.ndarray:
        return self.products / np.sqrt(np.outer(self.presence_squares, self.score_squares)).clip(min=1e-9)


class Places(Value):
    """Each pattern's patches, in the images that have it."""

    images: Count
    patches: Count
    in_frame: Count
    with_mask: Count  # in the images that have a mask
    in_mask: Count


class Presence(Value):
    sites: Annotated[int, Bounds(0, 1)]
    images: Annotated[int, Bounds(low=0)]
    links: Links
    covariation: Covariation
    places: Places

    def signs(self, pattern: int, label: int) -> Iterator[Sign]:
        having, lacking = self.links.having[pattern, label], self.links.lacking[pattern, label]
        if having and lacking and having + lacking >= (1 - MAX_UNDECIDED) * self.links.sites[label]:
            yield "site"
        places = self.places
        if places.patches[pattern] >= MIN_PATCHES and places.in_frame[pattern] >= IN_FRAME * places.patches[pattern]:
            yield "frame"
        if places.with_mask[pattern] >= MIN_PATCHES and places.in_mask[pattern] <= IN_MASK * places.with_mask[pattern]:
            yield "mask"


@task("MeasurePresence")
class MeasurePresence(PatchTask[Presence]):
    """Counts and sums of squares leave, on how each pattern goes with the labels, the model's scores and the masks."""

    is_figure: ClassVar[bool] = True
    model: Classifier
    centre: Array
    vectors: Array  # (patterns, features)

    def run(self, site: Site) -> Presence:
        if not (patches := self.patches(site)).examples:
            return self.zero()
        presence, places = self._located(patches)
        links, covariation = self._links(patches, presence), self._covariation(patches, presence)
        return Presence(sites=1, images=len(presence), links=links, covariation=covariation, places=places)

    def zero(self) -> Presence:
        patterns, classes = len(self.vectors), len(self.card.classes)
        having, lacking, ranked = np.zeros((3, patterns, classes), np.int64)
        sites, pairs = np.zeros((2, classes), np.int64)
        return Presence(
            sites=0,
            images=0,
            links=Links(sites=sites, having=having, lacking=lacking, pairs=pairs, ranked=ranked),
            covariation=Covariation(
                products=np.zeros((patterns, classes)),
                presence_squares=np.zeros(patterns),
                score_squares=np.zeros(classes),
            ),
            places=Places(**{name: np.zeros(patterns, np.int64) for name in Places.model_fields}),
        )

    def _located(self, patches: Patches) -> tuple[np.ndarray, Places]:
        """Each example's presence of each pattern, and the places of the patterns that enough patients have."""
        site, presence = patches.site, []
        counts, masked = np.zeros((5, len(self.vectors)), np.int64), np.zeros(len(self.vectors), np.int64)
        for example, cosines in zip(patches.examples, patches.cosines(self.vectors, self.centre), strict=True):
            presence.append(best := cosines.max(axis=0))
            mask = site.data.mask(example, self.card.framing, GRID)
            for pattern in np.flatnonzero(best >= PRESENT):
                own = patches_in(cosines[:, pattern])
                counts[:3, pattern] += 1, own.sum(), (own & FRAME).sum()
                if mask is not None:
                    counts[3:, pattern] += own.sum(), (own & mask).sum()
                    masked[pattern] += 1
        counts[:, counts[0] < site.least_patients] = counts[3:, masked < site.least_patients] = 0
        return np.array(presence), Places(**dict(zip(Places.model_fields, counts, strict=True)))

    def _links(self, patches: Patches, presence: np.ndarray) -> Links:
        links = self.zero().links
        for label, is_member in comparable(patches):
            inside, outside = presence[is_member], presence[~is_member]
            links.having[:, label], links.lacking[:, label] = (
                is_mark(inside, outside),
                contrast(inside, outside) < LACKS,
            )
            links.sites[label], links.pairs[label] = 1, len(inside) * len(outside)
            sides = zip(inside.T, np.sort(outside.T), strict=True)
            links.ranked[:, label] = [others.searchsorted(own).sum() for own, others in sides]
        return links

    def _covariation(self, patches: Patches, presence: np.ndarray) -> Covariation:
        from fedcore.analyses.loader import logits_by_example
        from fedcore.models.networks import network_of

        answers = logits_by_example(network_of(self.model), patches.site, patches.examples)
        cases = problem_of(self.card).cases(np.stack([own for _, own in answers]), patches.examples, self.card.classes)
        scores, total = cases.against_rest()[1] / SCALE, self.zero().covariation
        for rows in (rows for rows in cases.strata().T if rows.sum() >= patches.site.least_patients):
            own, model = (values[rows] - values[rows].mean(axis=0) for values in (presence, scores))
            total.products[:] += own.T @ model
            total.presence_squares[:] += np.square(own).sum(axis=0)
            total.score_squares[:] += np.square(model).sum(axis=0)
        return total


class Holdings(Value):
    has: list[bool]


@task("OwnUpToMarks")
class OwnUpToMarks(PatchTask[Holdings]):
    """For each confirmed region, whether it marks its class at this site leaves, without masks."""

    allow_unmasked: ClassVar[bool] = True
    regions: list[Region]

    def run(self, site: Site) -> Holdings:
        patches = self.patches(site)
        members = {self.card.classes[label]: is_member for label, is_member in comparable(patches)}

        def has(region: Region, presence: np.ndarray) -> bool:
            is_member = members.get(region.label)
            return is_member is not None and bool(is_mark(presence[is_member], presence[~is_member]))

        return Holdings(has=list(map(has, self.regions, patches.presence(self.regions).T)))
