"""How far a class's margin falls when a concept's segments are filled in, and in how many images a concept lies."""

from typing import Annotated, ClassVar

import numpy as np

from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.analyses.concepts.segmentation.masks import filled
from fedcore.analyses.concepts.tcav.examples import Curation
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Classifier
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS, Bounds
from fedcore.protocol.tasks import Task, task


class Effects(Value):
    """For each concept, summed over the images that have it. The user's own have only the count."""

    images: Annotated[Array, GROUPS]
    fall: Array
    square: Annotated[Array, Bounds(low=0)]  # of the fall
    area: Annotated[Array, Bounds(low=0)]  # as a share of the image


def with_regions_filled(
    image: np.ndarray, masks: np.ndarray, owners: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """The image as it is and then without each of the distinct `owners`, and the share of it that each covers."""
    regions = [masks[owners == concept].any(axis=0) for concept in np.unique(owners)]
    return [image, *(filled(image, region) for region in regions)], np.mean(regions, axis=(1, 2))


def falls(logits: np.ndarray, output: int) -> np.ndarray:
    """From the first row's margin to each other's."""
    margins = logits[:, output] - logits.mean(axis=1)
    return margins[0] - margins[1:]


@task("MeasureEffects")
class MeasureEffects(Task[Effects]):
    """For each concept, a count of images and three sums over them leave."""

    work: ClassVar[str] = "concepts"
    is_figure: ClassVar[bool] = True
    curation: Curation
    model: Classifier

    def run(self, site: Site) -> Effects:
        from fedcore.models.networks import network_of

        card, network, effects, centres = self.model.card, network_of(self.model), self.zero(), self.curation.centres
        segments = collection_of(site, self.curation.recipe)
        owners = segments.owners(centres)
        for rows, image, masks in segments.by_image(np.flatnonzero(owners >= 0)):
            concepts, (versions, areas) = np.unique(owners[rows]), with_regions_filled(image, masks, owners[rows])
            logits = network.logits(np.stack([card.framing(version) for version in versions]))
            fall = falls(logits, card.outputs[segments.classes[rows[0]]])
            effects.images[concepts] += 1
            effects.fall[concepts] += fall
            effects.square[concepts] += fall**2
            effects.area[concepts] += areas
        specimens = self.curation.specimens(site)
        effects.images[len(centres) :] = [
            len(set(specimens.images[rows])) for rows, _ in specimens.candidates[len(centres) :]
        ]
        return effects

    def zero(self) -> Effects:
        fall, square, area = np.zeros((3, len(self.curation)))
        return Effects(images=np.zeros(len(self.curation), np.int64), fall=fall, square=square, area=area)
