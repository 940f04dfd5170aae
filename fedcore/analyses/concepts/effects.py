"""Concept ablation: how far a class's margin drops when a concept's segments are filled in from their surroundings.

A run measures it on the sites' images, and `fedcore explain` on a new image.
"""

from typing import TYPE_CHECKING, Annotated, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.kmeans import nearest
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.analyses.concepts.segmentation.masks import filled
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.analyses.concepts.tcav.examples import Curation
from fedcore.core.errors import InputError, listing
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Classifier
from fedcore.models.foundation.catalogue import digests_of
from fedcore.models.predicting import problem_of
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS, Bounds
from fedcore.protocol.tasks import Task, task

if TYPE_CHECKING:
    from fedcore.models.networks import Network

# A new segment belongs to a concept if its cosine to the centroid is at least this share of the mean cosine of the
# concept's own segments. That mean equals the centroid's norm.
MIN_RELATIVE_COSINE = 0.75


class Effects(Value):
    """Sums for each concept, over the images that contain it. User-defined concepts have only the count."""

    images: Annotated[Array, GROUPS]
    fall: Array  # the drop in the margin, in logits
    square: Annotated[Array, Bounds(low=0)]  # the square of that drop
    area: Annotated[Array, Bounds(low=0)]  # as a share of the image


def ablate(
    network: "Network", image: np.ndarray, masks: np.ndarray, assignments: np.ndarray, label: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The concepts among the masks' `assignments`, the drop in the margin without each, and its share of the image."""
    card, concepts = network.card, np.unique(assignments)
    regions = [masks[assignments == concept].any(axis=0) for concept in concepts]
    versions = [image, *(filled(image, region) for region in regions)]
    logits = network.logits(np.stack([card.framing(version) for version in versions]))
    margins = problem_of(card).explained(logits, card.outputs[label], centred=True)
    return concepts, margins[0] - margins[1:], np.mean(regions, axis=(1, 2))


@task("MeasureEffects")
class MeasureEffects(Task[Effects]):
    """Ablates each concept in this site's images. Only an image count and three sums per concept leave the site."""

    work: ClassVar[str] = "concepts"
    is_figure: ClassVar[bool] = True
    curation: Curation
    model: Classifier

    def run(self, site: Site) -> Effects:
        from fedcore.models.networks import network_of

        network, effects, centres = network_of(self.model), self.zero(), self.curation.centres
        segments = collection_of(site, self.curation.recipe)
        assignments = segments.owners(centres)
        for rows, image, masks in segments.by_image(np.flatnonzero(assignments >= 0)):
            concepts, drop, areas = ablate(network, image, masks, assignments[rows], segments.classes[rows[0]])
            effects.images[concepts] += 1
            effects.fall[concepts] += drop
            effects.square[concepts] += drop**2
            effects.area[concepts] += areas
        examples = self.curation.examples(site)
        for concept, (rows, _) in enumerate(examples.candidates[len(centres) :], len(centres)):
            effects.images[concept] = len(set(examples.images[rows]))
        return effects

    def zero(self) -> Effects:
        drop, square, area = np.zeros((3, len(self.curation)))
        return Effects(images=np.zeros(len(self.curation), np.int64), fall=drop, square=square, area=area)


class Present(NamedTuple):
    """A concept that was recognised in one new image."""

    id: str
    name: str | None
    similarity: float  # of its nearest segment
    area: float
    effect: float  # on the margin of the class that is explained


class Recogniser:
    """Finds a dictionary's concepts in new images, and ablates them."""

    def __init__(self, dictionary: Dictionary, model: Classifier) -> None:
        from fedcore.analyses.concepts.segmentation.extraction import Extractor
        from fedcore.models.networks import network_of

        spec = dictionary.recipe.spec.model_copy(update={"filter": "none", "own": None})
        known = dictionary.recipe.digests
        if differing := [name for name, digest in digests_of(spec).items() if digest != known.get(name)]:
            raise InputError(f"This machine's copy of {listing(differing)} is not the run's. Give it the same files.")
        self._dictionary, self._extractor, self._network = dictionary, Extractor(spec), network_of(model)

    def concepts_in(self, pixels: ArrayLike, label: str) -> list[Present]:
        """The concepts in the image, with the largest effect on `label` first.

        The concepts of every class are looked for, as a stamp may lie on an image of any class.
        """
        dictionary, network, centroids = self._dictionary, self._network, self._dictionary.centres.centroids
        image, masks, embeddings = self._extractor.of_image(np.asarray(pixels))
        assignments = nearest(embeddings, centroids)
        cosines = (embeddings * unit(centroids)[assignments]).sum(axis=1)
        if not (is_near := cosines >= MIN_RELATIVE_COSINE * np.linalg.norm(centroids, axis=1)[assignments]).any():
            return []
        ablated = ablate(network, image, masks[is_near], assignments[is_near], network.card.classes.index(label))
        found = []
        for row, effect, area in zip(*ablated, strict=True):
            concept, similarity = dictionary.ids[row], float(cosines[assignments == row].max())
            found.append(Present(concept, dictionary.name_of(concept), similarity, float(area), float(effect)))
        return sorted(found, key=lambda one: -one.effect)
