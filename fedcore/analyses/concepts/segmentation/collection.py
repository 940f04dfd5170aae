"""The segments that a site brings to a run: which images are sampled, and how their segments are grouped.

Any task can rebuild the collection from the cache, so a site may restart.

Under a `leastGroup` (a minimum group size), a class's images are cut into batches that depend only on the data, and a
sample is a number of whole batches. No group spans two batches, so runs with different `imagesPerClass` share their
groups.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import TYPE_CHECKING

import numpy as np

from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.microaggregation import NO_GROUP, first_groups, group_means, microaggregate
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.data.manifest import Example, Split
from fedcore.data.patients import blocks, patient_numbers
from fedcore.protocol.site import Site
from fedcore.spec.concepts import ConceptSpec

if TYPE_CHECKING:
    from fedcore.analyses.concepts.segmentation.extraction import Extractor

FIRST_BATCH_ENDS, BATCH = (8, 30), 100  # in images. Later batches end at multiples of BATCH.
MIN_PROBABILITY = 0.5  # to pass a filter, as published


def sampled_batches(site: Site, recipe: Recipe, *splits: Split) -> list[list[Example]]:
    """Each class's first batches, until they hold `imagesPerClass` images."""
    asked, batches = recipe.spec.images_per_class, []
    for examples in site.data.by_class(recipe.classes, *splits):
        if site.least_patients == 1:
            batches.append(examples[:asked])
        else:
            spans = blocks(examples, site.least_patients, chain(FIRST_BATCH_ENDS, count(BATCH, BATCH)))
            batches += [examples[span.start : span.stop] for span in spans if span.start < asked]
    return batches


def image_groups(site: Site, batches: list[list[Example]]) -> np.ndarray:
    """For each image of the `batches` in turn, the index of the first image of its group."""
    sizes = np.array([len(span) for batch in batches for span in blocks(batch, site.least_patients)], np.int64)
    return np.repeat(sizes.cumsum() - sizes, sizes)


@dataclass(frozen=True)
class Collection:
    """A site's segments. `images` and the arrays after it have one row for each segment.

    Whatever leaves the site must treat a group's segments alike. With a `leastGroup` of 1, each is a group of its own.
    """

    site: Site
    spec: ConceptSpec
    examples: list[Example]
    image_groups: np.ndarray  # for each of `examples`
    images: np.ndarray  # the index of the segment's image in `examples`
    mask_indices: np.ndarray  # the index of its mask among that image's masks
    classes: np.ndarray
    groups: np.ndarray  # the row of its group's first segment
    probabilities: np.ndarray  # its group's mean probability of showing its class; 0 with no filter
    embeddings: np.ndarray  # its group's mean
    own_embeddings: np.ndarray  # its own embedding, used only to choose thumbnails

    def by_group(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each group's mean embedding, class and size."""
        rows, sizes = np.unique(self.groups, return_counts=True)
        return self.embeddings[rows], self.classes[rows], sizes

    def by_image(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields the rows, pixels and masks of each image that holds some of `rows`, and reports progress."""
        from fedcore.analyses.concepts.segmentation.extraction import working_image

        images, site = np.unique(self.images[rows]), self.site
        for done, image in enumerate(images):
            site.progress(done, len(images))
            here, example = rows[self.images[rows] == image], self.examples[image]
            masks = _extractor(site, self.spec).masks(example, site.data, site.cache)
            yield here, working_image(example, site.data), masks[self.mask_indices[here]]

    def owners(self, centres: Centres) -> np.ndarray:
        """Each segment's concept, which is that of its group, or -1 if it has none."""
        return centres.owners(self.embeddings, self.classes)[self.groups]

    def cosines(self, centres: Centres, concept: int, rows: np.ndarray) -> np.ndarray:
        """Cosines to a centroid, for `rows` of whole groups. They are equal within a group, even in their rounding."""
        return group_means(centres.cosines(concept, self.embeddings[rows]), self.groups[rows])

    def members(self, centres: Centres, count: int) -> list[np.ndarray]:
        """For each concept, the rows of its `count` nearest members and the rest of their groups, the nearest first."""
        assignments, found = self.owners(centres), []
        for concept in range(len(centres)):
            rows = np.flatnonzero(assignments == concept)
            ranked = rows[np.argsort(-self.cosines(centres, concept, rows), kind="stable")]
            found.append(first_groups(ranked, self.groups, count))
        return found

    def typical(self, centres: Centres, limit: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each concept's gallery: its most typical rows, each from a different image, and their typicality."""
        found = []
        for concept, rows in enumerate(self.members(centres, self.spec.curated)):
            typicality = centres.cosines(concept, self.own_embeddings[rows]) + self.probabilities[rows]
            order = np.argsort(-typicality, kind="stable")
            best = order[np.sort(np.unique(self.images[rows[order]], return_index=True)[1])][:limit]
            found.append((rows[best], typicality[best]))
        return found

    def typical_groups(self, centres: Centres, count: int) -> list[np.ndarray]:
        """Each concept's `count` most typical rows and the rest of their groups, so that they can be summed."""
        if self.site.least_patients == 1:
            return [rows for rows, _ in self.typical(centres, count)]
        found = []
        for concept, rows in enumerate(self.members(centres, self.spec.curated)):
            typicality = self.cosines(centres, concept, rows) + self.probabilities[rows]
            found.append(first_groups(rows[np.argsort(-typicality, kind="stable")], self.groups, count))
        return found

    def image_text_vectors(self, rows: np.ndarray) -> np.ndarray:
        """The image-text embeddings of the cut-out segments in `rows`, which must be sorted and not empty."""
        extractor, site, vectors = _extractor(self.site, self.spec), self.site, []
        for done, image in enumerate(images := np.unique(self.images[rows])):
            site.progress(done, len(images))
            example, indices = self.examples[image], self.mask_indices[rows[self.images[rows] == image]].tolist()
            if self.spec.reads_every_segment:
                vectors += list(extractor.image_text_vectors(example, site.data, site.cache)[indices])
            else:
                vectors += [extractor.image_text_vector(example, index, site.data, site.cache) for index in indices]
        return np.array(vectors)

    def box_vectors(self, rows: np.ndarray) -> np.ndarray:
        """The image-text embeddings of the segments' bounding boxes."""
        extractor, site, vectors = _extractor(self.site, self.spec), self.site, []
        for done, row in enumerate(rows):
            site.progress(done, len(rows))
            example, index = self.examples[self.images[row]], int(self.mask_indices[row])
            vectors.append(extractor.box_vector(example, index, site.data, site.cache))
        return np.array(vectors)

    def vectors_in_place(self, rows: np.ndarray) -> np.ndarray:
        """The image-text embeddings of the segments' whole images, and of their places in them: (2, rows, features)."""
        extractor, site, vectors = _extractor(self.site, self.spec), self.site, []
        for done, row in enumerate(rows):
            site.progress(done, len(rows))
            own = extractor.vectors_in_place(self.examples[self.images[row]], site.data, site.cache)
            vectors.append(own[[0, 1 + self.mask_indices[row]]])
        return np.stack(vectors, axis=1)

    def whole_image_vectors(self, count: int) -> list[np.ndarray]:
        """The image-text embeddings of the first `count` images, and of the rest of their groups."""
        extractor, site = _extractor(self.site, self.spec), self.site
        images = first_groups(np.arange(len(self.examples)), self.image_groups, count)
        return [extractor.vectors_in_place(self.examples[image], site.data, site.cache)[0] for image in images]

    def text_vectors(self, words: list[str]) -> np.ndarray:
        return _extractor(self.site, self.spec).text_vectors(words, self.site.cache)


def collection_of(site: Site, recipe: Recipe) -> Collection:
    site, key = _scaled(site, recipe), f"segments {site.least_patients} {recipe.model_dump_json()}"
    examples, arrays = site.remember(key, lambda: _collect(site, recipe))
    return Collection(site, recipe.spec, examples, *arrays)


def ungrouped_collection_of(site: Site, recipe: Recipe) -> Collection:
    """The collection without groups, for DP sums. Their sensitivity bound would fail if an image could alter groups."""
    return collection_of(replace(site, least_patients=1), recipe)


def embedded(
    site: Site, recipe: Recipe, examples: list[Example], with_image_text: bool = False
) -> Iterator[np.ndarray]:
    """Yields the embeddings of each image's segments, and reports progress."""
    from fedcore.analyses.concepts.segmentation.jobs import fill_cache

    recipe.check_models()
    site = _scaled(site, recipe)
    if site.pool:
        fill_cache(site, site.pool, recipe, examples)
    extractor = _extractor(site, recipe.spec)
    for done, example in enumerate(extractor.extracted(examples, site.data, site.cache, with_image_text)):
        site.progress(len(examples) if site.pool else done, len(examples))
        yield extractor.embeddings(example, site.data, site.cache)


def _scaled(site: Site, recipe: Recipe) -> Site:
    """The site, with its deep images on the model's intensity scale."""
    return replace(site, data=site.data.scaled(recipe.scale))


def _extractor(site: Site, spec: ConceptSpec) -> "Extractor":
    from fedcore.analyses.concepts.segmentation.extraction import extractor_for

    return extractor_for(spec, site.precision)


def _collect(site: Site, recipe: Recipe) -> tuple[list[Example], list[np.ndarray]]:
    """The examples and arrays of a `Collection`, in the order of its fields."""
    batches = sampled_batches(site, recipe, *recipe.splits)
    examples = list(chain.from_iterable(batches))
    images, mask_indices, classes, probabilities, embeddings = _extract(site, recipe, examples)
    groups = _partition(site, batches, images, embeddings)
    probabilities, is_kept = group_means(probabilities, groups), groups != NO_GROUP
    if recipe.spec.filter != "none":  # after the grouping, so that runs with and without a filter share their groups
        is_kept &= probabilities >= MIN_PROBABILITY
    _, first_rows, numbers = np.unique(groups[is_kept], return_index=True, return_inverse=True)
    groups, embeddings = first_rows[numbers], embeddings[is_kept]
    indices = [image_groups(site, batches), images[is_kept], mask_indices[is_kept], classes[is_kept], groups]
    return examples, [*indices, probabilities[is_kept], group_means(embeddings, groups), embeddings]


def _extract(site: Site, recipe: Recipe, examples: list[Example]) -> list[np.ndarray]:
    """Each segment's image, mask index, class, filter probability and embedding."""
    empty = np.empty(0, np.int64)
    rows = [(empty, empty, empty, np.empty(0), np.empty((0, recipe.features)))]
    by_image = embedded(site, recipe, examples, recipe.spec.filter == "class")
    for image, (example, embeddings) in enumerate(zip(examples, by_image, strict=True)):
        size, label = len(embeddings), recipe.classes.index(example.label)
        probabilities = np.zeros(size)
        if recipe.spec.filter != "none" and size:
            probabilities = _extractor(site, recipe.spec).probabilities(example, recipe, site.data, site.cache)
        rows.append((np.full(size, image), np.arange(size), np.full(size, label), probabilities, embeddings))
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def _partition(site: Site, batches: list[list[Example]], images: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Each segment's group, found by microaggregation within its batch of images."""
    groups, first = np.arange(len(images)), 0
    for done, batch in enumerate(batches if site.least_patients > 1 else ()):
        site.progress(done, len(batches))
        rows = np.flatnonzero((first <= images) & (images < first + len(batch)))
        patients = np.array(patient_numbers(batch))[images[rows] - first]
        found = microaggregate(embeddings[rows], patients, site.least_patients)
        groups[rows], first = np.where(found == NO_GROUP, NO_GROUP, rows[found]), first + len(batch)
    return groups
