"""All the segments that a site brings to a run. Any task can rebuild it from the cache, so a site may restart."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedcore.concepts.recipe import Recipe
from fedcore.data.manifest import Example
from fedcore.federation.site import Site
from fedcore.spec.experiment import ConceptSpec

LEAST_CHANCE = 0.5  # for `filter: class`, as published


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
        from fedcore.concepts.extraction import extractor_for, working_image

        images, site = np.unique(self.images[rows]), self.site
        for done, image in enumerate(images):
            site.progress(done, len(images))
            here, example = rows[self.images[rows] == image], self.examples[image]
            masks = extractor_for(self.spec, site.precision).masks(example, site.data, site.cache)
            yield here, working_image(example, site.data), masks[self.places[here]]


def collection_of(site: Site, recipe: Recipe) -> Collection:
    examples, columns = site.remember(recipe.model_dump_json(), lambda: _extract(site, recipe))
    return Collection(site, recipe.spec, examples, *columns)


def _extract(site: Site, recipe: Recipe) -> tuple[list[Example], list[np.ndarray]]:
    from fedcore.concepts.extraction import extractor_for
    from fedcore.concepts.pooling import fill_cache

    recipe.check_models()
    spec, extractor = recipe.spec, extractor_for(recipe.spec, site.precision)
    examples = [e for name in recipe.classes for e in site.data.examples("train", label=name)[: spec.images_per_class]]
    if site.pool:
        fill_cache(site, site.pool, recipe, examples)
    nothing = np.empty(0, np.int64)
    rows = [(nothing, nothing, nothing, np.empty(0), np.empty((0, recipe.features)))]
    for image, example in enumerate(examples):
        site.progress(len(examples) if site.pool else image, len(examples))
        embeddings = extractor.embeddings(example, site.data, site.cache)
        chances, places = np.zeros(len(embeddings)), np.arange(len(embeddings))
        if spec.filter == "class" and len(embeddings):
            chances = extractor.class_chances(example, recipe.classes, site.data, site.cache)
            places = places[chances >= LEAST_CHANCE]
        label = recipe.classes.index(example.label)
        rows.append(
            (np.full(len(places), image), places, np.full(len(places), label), chances[places], embeddings[places])
        )
    return examples, [np.concatenate(column) for column in zip(*rows, strict=True)]
