"""All that a site could fit a CAV on: its segments, then its segmented images whole, then the users' examples."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fedcore.concepts.centres import Centres
from fedcore.concepts.collection import collection_of
from fedcore.concepts.microaggregation import first_groups, group_means
from fedcore.concepts.naming import built_in_vocabulary
from fedcore.concepts.recipe import Recipe
from fedcore.concepts.sampling import image_groups
from fedcore.concepts.segments import isolated
from fedcore.data.framing import Framing
from fedcore.data.manifest import Example, uniform
from fedcore.data.naming import class_key
from fedcore.federation.site import Site

HELD_OUT = 0.2  # of the patients, or of the groups: no CAV is fitted on them, so that they can test it
AMONG_THE_BEST = 3  # a segment fits a prompt only if fewer words of the built-in vocabulary fit it better
AT_ONCE = 16


def examples_in(site: Site, folder: str) -> list[Example]:
    return [example for example in site.data.manifest.concept_examples if class_key(example.label) == class_key(folder)]


class Specimens:
    """Every set of rows that it gives is made of whole `groups`, each of which is numbered by its first row."""

    def __init__(self, site: Site, recipe: Recipe, centres: Centres) -> None:
        self._site, self._spec, self._centres = site, recipe.spec, centres
        self._segments = segments = collection_of(site, recipe)
        self._examples, self.folders = list(segments.examples), {}
        self.whole = len(segments.images) + np.arange(len(segments.examples))
        groups = [segments.groups, len(segments.images) + segments.image_groups]
        for name in recipe.spec.folders:
            examples = site.sample(examples_in(site, name), recipe.spec.most_per_site)
            first = len(segments.images) + len(self._examples)
            self.folders[name] = first + np.arange(len(examples))
            groups.append(first + image_groups(site, [examples]))
            self._examples += examples
        self.groups = np.concatenate(groups)
        self.images = np.concatenate([segments.images, np.arange(len(self._examples))])
        self._places = np.concatenate([segments.places, np.full(len(self._examples), -1)])

    @property
    def units(self) -> np.ndarray:
        """What the significance test shuffles whole: images, or else groups, which reach across images."""
        return self.images if self._site.least_patients == 1 else self.groups

    @cached_property
    def is_held_out(self) -> np.ndarray:
        if self._site.least_patients > 1:
            return self.draws(np.arange(len(self.groups)), "cav") < HELD_OUT
        segmented = len(self._segments.examples)
        names = [e.unit for e in self._examples[:segmented]] + [e.digest for e in self._examples[segmented:]]
        return (np.array([uniform(name, "cav") for name in names]) < HELD_OUT)[self.images]

    @cached_property
    def candidates(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each concept, the found ones first: its rows, the most typical first, and how typical, from -1 to 1."""
        segments, centres = self._segments, self._centres
        members = segments.members(centres, self._spec.most_per_site)
        found = [(rows, segments.cosines(centres, concept, rows)) for concept, rows in enumerate(members)]
        for own in self._spec.own or ():
            if own.prompt:
                found.append(self._fitting(own.prompt))
            else:
                found.append((self.folders[own.name], np.ones(len(self.folders[own.name]))))
        return found

    def draws(self, rows: np.ndarray, purpose: str) -> np.ndarray:
        """From 0 to 1, one for each group. They go by content, and so are the same wherever an image lies."""
        names = (f"{self._examples[self.images[row]].digest}/{self._places[row]}" for row in self.groups[rows])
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
        seen = group_means(segments.image_text_vectors(np.arange(len(segments.images))), segments.groups)
        cosines = (seen @ segments.text_vectors([prompt])[0])[segments.groups]
        fits = (seen @ rivals.T > cosines[:, None] + 1e-5).sum(axis=1) < AMONG_THE_BEST
        rows = np.flatnonzero(fits[segments.groups])
        rows = first_groups(rows[np.argsort(-cosines[rows], kind="stable")], segments.groups, self._spec.most_per_site)
        return rows, cosines[rows]
