"""Concept ablation: how far a class's margin drops when a concept's segments are filled in with the mean colour."""

from typing import Annotated, ClassVar

import numpy as np

from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.analyses.concepts.segmentation.masks import filled
from fedcore.analyses.concepts.tcav.examples import Curation
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.models.predicting import problem_of
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS, Bounds
from fedcore.protocol.tasks import Task, task


class Effects(Value):
    """Sums for each concept, over the images that contain it. User-defined concepts have only the count."""

    images: Annotated[Array, GROUPS]
    fall: Array  # the drop in the margin, in logits
    square: Annotated[Array, Bounds(low=0)]  # of that drop
    area: Annotated[Array, Bounds(low=0)]  # as a share of the image


def with_regions_filled(
    image: np.ndarray, masks: np.ndarray, assignments: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """The original image, then a copy with each concept filled in; and the share of the image that each covers."""
    regions = [masks[assignments == concept].any(axis=0) for concept in np.unique(assignments)]
    return [image, *(filled(image, region) for region in regions)], np.mean(regions, axis=(1, 2))


def margin_drops(card: ModelConfig, logits: np.ndarray, label: int) -> np.ndarray:
    """The drop in the class's margin from the first row of `logits` to each other row."""
    margins = problem_of(card).explained(logits, card.outputs[label], centred=True)
    return margins[0] - margins[1:]


@task("MeasureEffects")
class MeasureEffects(Task[Effects]):
    """Ablates each concept in this site's images. Only an image count and three sums per concept leave the site."""

    work: ClassVar[str] = "concepts"
    is_figure: ClassVar[bool] = True
    curation: Curation
    model: Classifier

    def run(self, site: Site) -> Effects:
        from fedcore.models.networks import network_of

        card, network, effects, centres = self.model.card, network_of(self.model), self.zero(), self.curation.centres
        segments = collection_of(site, self.curation.recipe)
        assignments = segments.owners(centres)
        for rows, image, masks in segments.by_image(np.flatnonzero(assignments >= 0)):
            concepts, (versions, areas) = (
                np.unique(assignments[rows]),
                with_regions_filled(image, masks, assignments[rows]),
            )
            logits = network.logits(np.stack([card.framing(version) for version in versions]))
            drop = margin_drops(card, logits, segments.classes[rows[0]])
            effects.images[concepts] += 1
            effects.fall[concepts] += drop
            effects.square[concepts] += drop**2
            effects.area[concepts] += areas
        examples = self.curation.examples(site)
        effects.images[len(centres) :] = [
            len(set(examples.images[rows])) for rows, _ in examples.candidates[len(centres) :]
        ]
        return effects

    def zero(self) -> Effects:
        drop, square, area = np.zeros((3, len(self.curation)))
        return Effects(images=np.zeros(len(self.curation), np.int64), fall=drop, square=square, area=area)
