"""The concepts of a dictionary that are present in one new image, for `fedcore explain`."""

import numpy as np
from numpy.typing import ArrayLike

from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.effects import falls, with_regions_filled
from fedcore.analyses.concepts.findings import Present
from fedcore.analyses.concepts.kmeans import nearest
from fedcore.analyses.concepts.segmentation.extraction import WORKING_SIZE, Extractor
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.core.errors import InputError, listing
from fedcore.data.readers.images import within
from fedcore.models.classifier import Classifier
from fedcore.models.foundation.catalogue import digests_of
from fedcore.models.networks import network_of

NEAR = 0.75  # of the mean cosine of a concept's own segments, which is its centroid's length


class Recogniser:
    def __init__(self, dictionary: Dictionary, model: Classifier) -> None:
        spec = dictionary.recipe.spec.model_copy(update={"filter": "none", "own": None})
        known = dictionary.recipe.digests
        if differing := [name for name, digest in digests_of(spec).items() if digest != known.get(name)]:
            raise InputError(f"This machine's copy of {listing(differing)} is not the run's. Give it the same files.")
        self._dictionary, self._extractor, self._network = dictionary, Extractor(spec), network_of(model)

    def concepts_in(self, pixels: ArrayLike, label: str) -> list[Present]:
        """Those of any class, as a stamp may lie on anything. The largest effect is first."""
        dictionary, card, image = self._dictionary, self._network.card, within(np.asarray(pixels), WORKING_SIZE)
        centroids, (masks, embeddings) = dictionary.centres.centroids, self._extractor.of_image(image)
        owners = nearest(embeddings, centroids)
        cosines = (embeddings * unit(centroids)[owners]).sum(axis=1)
        if not (is_near := cosines >= NEAR * np.linalg.norm(centroids, axis=1)[owners]).any():
            return []
        versions, areas = with_regions_filled(image, masks[is_near], owners[is_near])
        logits = self._network.logits(np.stack([card.framing(version) for version in versions]))
        effects = falls(logits, card.outputs[card.classes.index(label)])
        found = [
            Present(
                dictionary.ids[n],
                dictionary.name_of(dictionary.ids[n]),
                float(cosines[owners == n].max()),
                area,
                effect,
            )
            for n, area, effect in zip(np.unique(owners[is_near]), areas.tolist(), effects.tolist(), strict=True)
        ]
        return sorted(found, key=lambda one: -one.effect)
