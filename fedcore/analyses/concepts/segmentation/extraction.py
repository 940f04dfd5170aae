"""Segments and embeds images through the site's cache.

A model is loaded only when something is not cached. Each image goes through a model alone, or in a batch of a fixed
size, so a result does not depend on which other images were cached.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain

import numpy as np

from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.masks import boxed, isolated
from fedcore.analyses.concepts.segmentation.segmenter import Segmenter
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset
from fedcore.data.manifest import Example
from fedcore.data.readers.images import within
from fedcore.models.devices import Precision, best_device, quickest_precision
from fedcore.models.download import file_digest
from fedcore.models.foundation import catalogue, patch_segments, plugins
from fedcore.models.foundation.clip import ImageText, load_image_text
from fedcore.models.foundation.dinov2 import Embedder
from fedcore.spec.concepts import ConceptSpec

WORKING_SIZE = 384  # the longest side at which masks are kept
PROMPT = "a photo of a {}"
METHOD = 4  # part of the cache keys. Raise it when the same settings come to give other masks or vectors.
KeyOf = Callable[[Example, Dataset], list[object]]
Compute = Callable[[list[Example]], list[np.ndarray]]


class Extractor:
    def __init__(self, spec: ConceptSpec, precision: Precision | None = None) -> None:
        self._spec, self._files, self._device = spec, catalogue.weight_files(spec), best_device()
        self._digests = catalogue.digests_of(spec)
        self._precision = precision or quickest_precision(self._device)
        self._segmenter = Segmenter(spec, self._precision)

    def masks(self, example: Example, data: Dataset, cache: Cache) -> np.ndarray:
        """The image's masks (segments, height, width), at the size of `working_image`."""
        key = self._mask_key(example, data)
        return cache.array("masks", key, lambda: self._segmenter([working_image(example, data)])[0])

    def extracted(
        self, examples: Sequence[Example], data: Dataset, cache: Cache, with_image_text: bool = False
    ) -> Iterator[Example]:
        """Yields each of the `examples` once its masks and their vectors are cached. A GPU takes several at a time."""

        def fill(kind: str, key_of: KeyOf, some: Sequence[Example], compute: Compute) -> None:
            if new := [example for example in some if not cache.has(kind, key_of(example, data))]:
                for example, array in zip(new, compute(new), strict=True):
                    cache.array(kind, key_of(example, data), array.copy)

        def of_views(embed: Callable[[list[np.ndarray]], np.ndarray], some: list[Example]) -> list[np.ndarray]:
            views = [self.views(example, data, cache) for example in some]
            return np.split(embed(list(chain(*views))), np.cumsum([len(own) for own in views[:-1]], dtype=int))

        at_once = self._segmenter.at_once
        for start in range(0, len(examples), at_once):
            batch = examples[start : start + at_once]
            fill("masks", self._mask_key, batch, lambda new: self._segmenter([working_image(one, data) for one in new]))
            if not (self._spec.uses_patches or plugins.is_plugin(self._spec.models.embedder)):
                fill("embeddings", self._embedding_key, batch, lambda new: of_views(self._embedder, new))
            if with_image_text:
                segmented = [example for example in batch if len(self.masks(example, data, cache))]
                fill("image-text", self._image_text_key, segmented, lambda new: of_views(self._image_text.images, new))
            yield from batch

    def views(self, example: Example, data: Dataset, cache: Cache) -> list[np.ndarray]:
        image = working_image(example, data)
        return [isolated(image, mask, self._spec.isolate) for mask in self.masks(example, data, cache)]

    def embeddings(self, example: Example, data: Dataset, cache: Cache) -> np.ndarray:
        key = self._embedding_key(example, data)
        return cache.array(
            "embeddings", key, lambda: self._embedded(working_image(example, data), self.masks(example, data, cache))
        )

    def of_image(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An image at the working size, its masks and their embeddings, bypassing the cache."""
        image = within(pixels, WORKING_SIZE)
        [masks] = self._segmenter([image])
        return image, masks, self._embedded(image, masks)

    def probabilities(self, example: Example, recipe: Recipe, data: Dataset, cache: Cache) -> np.ndarray:
        """The probability that each segment shows the image's class. The image must have at least one segment."""
        if plugins.is_plugin(name := self._spec.filter):
            key = [*self._view_key(example, data, plugins.release_of("filter", name)), example.label]
            return cache.array(
                "filter", key, lambda: plugins.filtered(name, self.views(example, data, cache), example.label)
            )
        prompts = [PROMPT.format(name) for name in recipe.class_prompts]
        key = [METHOD, self._image_text_digest, prompts]
        texts = cache.array("texts", key, lambda: self._image_text.scale * self._image_text.texts(prompts))
        logits = self.image_text_vectors(example, data, cache) @ texts.T
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds[:, recipe.classes.index(example.label)] / odds.sum(axis=1)

    def image_text_vectors(self, example: Example, data: Dataset, cache: Cache) -> np.ndarray:
        key = self._image_text_key(example, data)
        return cache.array("image-text", key, lambda: self._image_text.images(self.views(example, data, cache)))

    def image_text_vector(self, example: Example, mask_index: int, data: Dataset, cache: Cache) -> np.ndarray:
        """The image-text embedding of a single segment, as naming needs only a few."""
        key = [*self._image_text_key(example, data), mask_index]
        return cache.array(
            "image-text", key, lambda: self._image_text.images([self.views(example, data, cache)[mask_index]])[0]
        )

    def box_vector(self, example: Example, mask_index: int, data: Dataset, cache: Cache) -> np.ndarray:
        """The image-text embedding of one segment's bounding box."""

        def embed() -> np.ndarray:
            box = boxed(working_image(example, data), self.masks(example, data, cache)[mask_index])
            return self._image_text.images([box])[0]

        return cache.array("image-text", [*self._image_text_key(example, data), "box", mask_index], embed)

    def vectors_in_place(self, example: Example, data: Dataset, cache: Cache) -> np.ndarray:
        """The image-text embedding of the whole image, followed by that of each segment where it lies."""

        def embed() -> np.ndarray:
            return self._image_text.in_place(working_image(example, data), self.masks(example, data, cache))

        return cache.array("image-text", [*self._image_text_key(example, data), "in place"], embed)

    def text_vectors(self, words: list[str], cache: Cache) -> np.ndarray:
        prompts = [PROMPT.format(word.removeprefix("a ").removeprefix("an ")) for word in words]
        return cache.array("words", [METHOD, self._image_text_digest, prompts], lambda: self._image_text.texts(prompts))

    def _embedded(self, image: np.ndarray, masks: np.ndarray) -> np.ndarray:
        if self._spec.uses_patches:  # cut out, such segments would be told apart by their ragged shapes
            return patch_segments.mean_tokens(self._segmenter.tokens(image), masks)
        return self._embedder([isolated(image, mask, self._spec.isolate) for mask in masks])

    def _mask_key(self, example: Example, data: Dataset) -> list[object]:
        return [data.pixel_key(example), self._mask_settings]

    def _view_key(self, example: Example, data: Dataset, digest: str | None) -> list[object]:
        return [*self._mask_key(example, data), self._spec.isolate, digest, self._precision]

    def _embedding_key(self, example: Example, data: Dataset) -> list[object]:
        embedder = catalogue.embedder_among(self._digests, self._spec)
        return [*self._view_key(example, data, embedder), self._spec.embed_size]

    def _image_text_key(self, example: Example, data: Dataset) -> list[object]:
        *key, precision = self._view_key(example, data, self._image_text_digest)
        return [*key, "float32" if precision == "int8" else precision]  # this model is never quantised

    @cached_property
    def _mask_settings(self) -> list[object]:
        return [METHOD, *self._segmenter.settings(self._digests)]

    @cached_property
    def _image_text_digest(self) -> str:
        return file_digest(catalogue.image_text_file(self._spec))

    @cached_property
    def _embedder(self) -> Callable[[list[np.ndarray]], np.ndarray]:
        if plugins.is_plugin(name := self._spec.models.embedder):
            return partial(plugins.embedded, name)
        return Embedder(self._files[name].parent, self._spec.embed_size, self._device, self._precision)

    @cached_property
    def _image_text(self) -> ImageText:
        return load_image_text(catalogue.image_text_file(self._spec).parent, self._device, self._precision)


@lru_cache(maxsize=1)
def extractor_for(spec: ConceptSpec, precision: Precision | None) -> Extractor:
    """The sites of one process share one copy of the models."""
    return Extractor(spec, precision)


def working_image(example: Example, data: Dataset) -> np.ndarray:
    return within(data.image(example), WORKING_SIZE)
