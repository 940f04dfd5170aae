"""All the segments that a site brings to a run. Any task can rebuild it from the cache, so a site may restart."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedcore.concepts.centres import Centres
from fedcore.concepts.recipe import Recipe
from fedcore.data.manifest import Example, Split
from fedcore.federation.site import Site
from fedcore.spec.concepts import ConceptSpec

if TYPE_CHECKING:
    from fedcore.concepts.extraction import Extractor

LEAST_CHANCE = 0.5  # to pass a filter, as published


@dataclass(frozen=True)
class Collection:
    """Each array has one row for each segment."""

    site: Site
    spec: ConceptSpec
    examples: list[Example]
    images: np.ndarray  # which of `examples` it lies in
    places: np.ndarray  # which of that image's masks it is
    classes: np.ndarray
    chances: np.ndarray  # how much it looks like its class; 0 with no filter
    embeddings: np.ndarray

    def by_image(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each image that has some of `rows`: those rows, the image, and their masks. Shows progress."""
        from fedcore.concepts.extraction import working_image

        images, site = np.unique(self.images[rows]), self.site
        for done, image in enumerate(images):
            site.progress(done, len(images))
            here, example = rows[self.images[rows] == image], self.examples[image]
            masks = _extractor(site, self.spec).masks(example, site.data, site.cache)
            yield here, working_image(example, site.data), masks[self.places[here]]

    def owners(self, centres: Centres) -> np.ndarray:
        """Each segment's concept; -1 if it has none, or one that too few of the site's images have."""
        owners = centres.owners(self.embeddings, self.classes)
        few = [concept for concept in np.unique(owners) if not self.site.is_enough(self.images[owners == concept])]
        return np.where(np.isin(owners, few), -1, owners)

    def typical(self, centres: Centres, most: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each concept, the rows that show it best, each from another image, and how typical they are."""
        found = []
        for concept, rows in enumerate(centres.curated(self.embeddings, self.classes, self.spec.curated)):
            typicality = centres.cosines(concept, self.embeddings[rows]) + self.chances[rows]
            order = np.argsort(-typicality, kind="stable")
            best = order[np.sort(np.unique(self.images[rows[order]], return_index=True)[1])][:most]
            found.append((rows[best], typicality[best]))
        return found

    def image_text_vectors(self, rows: np.ndarray) -> np.ndarray:
        """For one or more sorted `rows`. Shows progress."""
        extractor, site, vectors = _extractor(self.site, self.spec), self.site, []
        for done, image in enumerate(images := np.unique(self.images[rows])):
            site.progress(done, len(images))
            example, places = self.examples[image], self.places[rows[self.images[rows] == image]].tolist()
            if self.spec.reads_every_segment:
                vectors += list(extractor.image_text_vectors(example, site.data, site.cache)[places])
            else:
                vectors += [extractor.image_text_vector(example, place, site.data, site.cache) for place in places]
        return np.array(vectors)

    def box_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Shows progress."""
        extractor, site, vectors = _extractor(self.site, self.spec), self.site, []
        for done, (image, place) in enumerate(zip(self.images[rows], self.places[rows].tolist(), strict=True)):
            site.progress(done, len(rows))
            vectors.append(extractor.box_vector(self.examples[image], place, site.data, site.cache))
        return np.array(vectors)

    def text_vectors(self, words: list[str]) -> np.ndarray:
        return _extractor(self.site, self.spec).text_vectors(words, self.site.cache)


def collection_of(site: Site, recipe: Recipe) -> Collection:
    examples, columns = site.remember(recipe.model_dump_json(), lambda: _extract(site, recipe))
    return Collection(site, recipe.spec, examples, *columns)


def segmented_examples(site: Site, recipe: Recipe, split: Split) -> list[Example]:
    asked = recipe.spec.images_per_class if split == "train" else recipe.spec.tested_per_class
    most = max(asked, site.least_group)
    return [example for name in recipe.classes for example in site.data.examples(split, classes=[name])[:most]]


def embedded(site: Site, recipe: Recipe, examples: list[Example]) -> Iterator[np.ndarray]:
    """Each image's segments' embeddings. Shows progress."""
    from fedcore.concepts.pooling import fill_cache

    recipe.check_models()
    if site.pool:
        fill_cache(site, site.pool, recipe, examples)
    extractor = _extractor(site, recipe.spec)
    for done, example in enumerate(extractor.segmented(examples, site.data, site.cache)):
        site.progress(len(examples) if site.pool else done, len(examples))
        yield extractor.embeddings(example, site.data, site.cache)


def _extractor(site: Site, spec: ConceptSpec) -> "Extractor":
    from fedcore.concepts.extraction import extractor_for

    return extractor_for(spec, site.precision)


def _extract(site: Site, recipe: Recipe) -> tuple[list[Example], list[np.ndarray]]:
    examples, nothing = segmented_examples(site, recipe, "train"), np.empty(0, np.int64)
    rows = [(nothing, nothing, nothing, np.empty(0), np.empty((0, recipe.features)))]
    for image, (example, embeddings) in enumerate(zip(examples, embedded(site, recipe, examples), strict=True)):
        chances, places = np.zeros(len(embeddings)), np.arange(len(embeddings))
        if recipe.spec.filter != "none" and len(embeddings):
            chances = _extractor(site, recipe.spec).chances(example, recipe, site.data, site.cache)
            places = places[chances >= LEAST_CHANCE]
        label = recipe.classes.index(example.label)
        rows.append(
            (np.full(len(places), image), places, np.full(len(places), label), chances[places], embeddings[places])
        )
    return examples, [np.concatenate(column) for column in zip(*rows, strict=True)]
