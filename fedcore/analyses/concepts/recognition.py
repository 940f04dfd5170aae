"""Recognises a dictionary's concepts in one new image, for `fedcore explain`."""

import numpy as np
from numpy.typing import ArrayLike

from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.effects import margin_drops, with_regions_filled
from fedcore.analyses.concepts.findings import Present
from fedcore.analyses.concepts.kmeans import nearest
from fedcore.analyses.concepts.segmentation.extraction import WORKING_SIZE, Extractor
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.core.errors import InputError, listing
from fedcore.data.readers.images import within
from fedcore.models.classifier import Classifier
from fedcore.models.foundation.catalogue import digests_of
from fedcore.models.networks import network_of

MIN_RELATIVE_COSINE = 0.75  # times the mean cosine of a concept's own segments, which equals its centroid's norm


class Recogniser:
    def __init__(self, dictionary: Dictionary, model: Classifier) -> None:
        spec = dictionary.recipe.spec.model_copy(update={"filter": "none", "own": None})
        known = dictionary.recipe.digests
        if differing := [name for name, digest in digests_of(spec).items() if digest != known.get(name)]:
            raise InputError(f"This machine's copy of {listing(differing)} is not the run's. Give it the same files.")
        self._dictionary, self._extractor, self._network = dictionary, Extractor(spec), network_of(model)

    def concepts_in(self, pixels: ArrayLike, label: str) -> list[Present]:
        """The concepts in the image, largest effect first. Those of any class count, as a stamp may lie on anything."""
        dictionary, card, image = self._dictionary, self._network.card, within(np.asarray(pixels), WORKING_SIZE)
        centroids, (masks, embeddings) = dictionary.centres.centroids, self._extractor.of_image(image)
        assignments = nearest(embeddings, centroids)
        cosines = (embeddings * unit(centroids)[assignments]).sum(axis=1)
        if not (is_near := cosines >= MIN_RELATIVE_COSINE * np.linalg.norm(centroids, axis=1)[assignments]).any():
            return []
        versions, areas = with_regions_filled(image, masks[is_near], assignments[is_near])
        logits = self._network.logits(np.stack([card.framing(version) for version in versions]))
        effects = margin_drops(card, logits, card.classes.index(label))
        found = [
            Present(
                dictionary.ids[n],
                dictionary.name_of(dictionary.ids[n]),
                float(cosines[assignments == n].max()),
                area,
                effect,
            )
            for n, area, effect in zip(np.unique(assignments[is_near]), areas.tolist(), effects.tolist(), strict=True)
        ]
        return sorted(found, key=lambda one: -one.effect)
