"""All that a site could fit a CAV on: its segments, then its segmented images whole, then the users' examples."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fedcore.concepts.centres import Centres
from fedcore.concepts.collection import collection_of
from fedcore.concepts.naming import built_in_vocabulary
from fedcore.concepts.recipe import Recipe
from fedcore.concepts.segments import isolated
from fedcore.data.framing import Framing
from fedcore.data.manifest import Example, uniform
from fedcore.data.naming import class_key
from fedcore.federation.site import Site

HELD_OUT = 0.2  # of the images: no CAV is fitted on them, so that they can test it
AMONG_THE_BEST = 3  # a segment fits a prompt only if fewer words of the built-in vocabulary fit it better
AT_ONCE = 16


def examples_in(site: Site, folder: str) -> list[Example]:
    return [example for example in site.data.manifest.concept_examples if class_key(example.label) == class_key(folder)]


class Specimens:
    def __init__(self, site: Site, recipe: Recipe, centres: Centres) -> None:
        self._site, self._spec, self._centres = site, recipe.spec, centres
        self._segments = segments = collection_of(site, recipe)
        self._examples, self.folders = list(segments.examples), {}
        self.whole = len(segments.images) + np.arange(len(segments.examples))
        for name in recipe.spec.folders:
            examples = examples_in(site, name)[: recipe.spec.most_per_site]
            self.folders[name] = len(segments.images) + len(self._examples) + np.arange(len(examples))
            self._examples += examples
        self.images = np.concatenate([segments.images, np.arange(len(self._examples))])
        self._places = np.concatenate([segments.places, np.full(len(self._examples), -1)])
        draws = [uniform(example.unit, "cav") for example in self._examples]
        self.is_held_out = (np.array(draws) < HELD_OUT)[self.images]

    @cached_property
    def candidates(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each concept, the found ones first: its rows, the most typical first, and how typical, from -1 to 1."""
        segments, centres = self._segments, self._centres
        members = centres.curated(segments.embeddings, segments.classes, self._spec.most_per_site)
        found = [(rows, centres.cosines(concept, segments.embeddings[rows])) for concept, rows in enumerate(members)]
        for own in self._spec.own or ():
            if own.prompt:
                found.append(self._fitting(own.prompt))
            else:
                found.append((self.folders[own.name], np.ones(len(self.folders[own.name]))))
        return found

    def if_enough(self, rows: np.ndarray) -> np.ndarray:
        """Without those for fitting, or those held out, if they lie in too few images for a figure to leave."""
        is_held_out = self.is_held_out[rows]
        fitted, held_out = (self._site.is_enough(self.images[rows[is_held_out == side]]) for side in (False, True))
        return rows[np.where(is_held_out, held_out, fitted)]

    def draws(self, rows: np.ndarray, purpose: str) -> np.ndarray:
        """From 0 to 1, by content alone, so that they are the same at whichever site an image lies."""
        names = (f"{self._examples[self.images[row]].digest}/{self._places[row]}" for row in rows)
        return np.array([uniform(name, purpose) for name in names])

    def framed(self, rows: np.ndarray, framing: Framing) -> Iterator[np.ndarray]:
        """Batches of the sorted `rows`, as the model is to see them. A segment is never cropped further."""
        are_segments, uncropped = self._places[rows] >= 0, Framing(size=framing.size)
        for _, image, masks in self._segments.by_image(rows[are_segments]):
            yield np.stack([uncropped(isolated(image, mask, self._spec.isolate)) for mask in masks])
        whole = self.images[rows[~are_segments]]
        for start in range(0, len(whole), AT_ONCE):
            self._site.progress(start, len(whole))
            yield np.stack([framing(self._site.data.image(self._examples[n])) for n in whole[start : start + AT_ONCE]])

    def _fitting(self, prompt: str) -> tuple[np.ndarray, np.ndarray]:
        segments, rivals = self._segments, self._segments.text_vectors(built_in_vocabulary())
        if not len(segments.images):
            return segments.images, np.empty(0)
        seen = segments.image_text_vectors(np.arange(len(segments.images)))
        cosines = seen @ segments.text_vectors([prompt])[0]
        rows = np.flatnonzero((seen @ rivals.T > cosines[:, None] + 1e-5).sum(axis=1) < AMONG_THE_BEST)
        rows = rows[np.argsort(-cosines[rows], kind="stable")[: self._spec.most_per_site]]
        return rows, cosines[rows]
