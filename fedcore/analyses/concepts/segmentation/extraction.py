"""Segments and embeds images through the site's cache, in the worker or as shards on the site's GPU pool.

A model is loaded only when something is not cached. Each image goes through a model alone, or in a batch of a fixed
size, so a result does not depend on which other images were cached.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path

import numpy as np

from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.masks import boxed, isolated, of_usable_size
from fedcore.core.files import write_whole
from fedcore.core.values import Value
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.manifest import Example
from fedcore.data.readers.images import within
from fedcore.models.devices import Precision, best_device, quickest_precision
from fedcore.models.download import file_digest, model_folder
from fedcore.models.foundation import catalogue, patch_segments, plugins
from fedcore.models.foundation.clip import ImageText, load_image_text
from fedcore.models.foundation.dinov2 import Embedder
from fedcore.protocol.gpu_queue import Shard
from fedcore.protocol.site import Pool, PoolPrecision, Site
from fedcore.spec.concepts import ConceptSpec

WORKING_SIZE = 384  # the longest side at which masks are kept
PROMPT = "a photo of a {}"
METHOD = 3  # part of the cache keys. Raise it when the same settings come to give other masks or vectors.
SHARD_SIZE = 8  # images
TICK = 0.2  # seconds between polls of the pool's queue
JOB = "job.json"
KeyOf = Callable[[Example, Dataset], list[object]]
Compute = Callable[[list[Example]], list[np.ndarray]]


class Segmenter:
    """Turns images into masks with SAM2, patch tokens, superpixels or a plug-in. Its model is loaded when needed."""

    def __init__(self, spec: ConceptSpec, precision: Precision) -> None:
        self._name, self._device = spec.segmenter, best_device()
        self._model = spec.models.embedder if spec.uses_patches else spec.models.segmenter
        self._quality = catalogue.QUALITIES[spec.quality]
        if spec.points_per_side:
            self._quality = replace(self._quality, points_per_side=spec.points_per_side, prompts=None)
        self._precision: Precision = precision if self._quality.approximate else "float32"
        self.at_once = catalogue.AT_ONCE[self._device.type]

    def __call__(self, images: list[np.ndarray]) -> list[np.ndarray]:
        """For each image, its masks (segments, height, width)."""
        return list(map(of_usable_size, self._segment(images)))

    def tokens(self, image: np.ndarray) -> np.ndarray:
        """The patch tokens from which `segmenter: patches` makes its masks."""
        return self._patch_model.patches([image])[0]

    def settings(self, digests: dict[str, str]) -> list[object]:
        """Everything that the masks depend on, for the cache keys."""
        if self._name == "slic":
            return ["slic"]
        if plugins.is_plugin(self._name):
            return [plugins.release_of("segmenter", self._name)]
        tuning = [*(part for part in astuple(self._quality) if part is not None), self._precision]
        return [self._name, digests[self._model], *(tuning if self._name == "sam2" else [])]

    @cached_property
    def _segment(self) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
        if self._name != "sam2":
            segment = self._of_one_image()
            return lambda images: list(map(segment, images))
        from fedcore.models.foundation.sam2.generator import Sam2Segmenter

        return Sam2Segmenter(model_folder(self._model), self._quality, self._device, self._precision, self.at_once)

    def _of_one_image(self) -> Callable[[np.ndarray], np.ndarray]:
        if self._name == "slic":
            from fedcore.models.foundation.slic import superpixels

            return superpixels
        if self._name == "patches":
            return lambda image: patch_segments.segments_of(self.tokens(image), *image.shape[:2])
        if plugins.is_plugin(self._name):
            return partial(plugins.segmented, self._name)
        from fedcore.models.foundation.sam2.meta import MetaSegmenter

        return MetaSegmenter(model_folder(self._model), self._device)

    @cached_property
    def _patch_model(self) -> Embedder:
        return Embedder(model_folder(self._model), patch_segments.SIDE, self._device, self._precision)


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
        return [data.look_of(example), self._mask_settings]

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


class Job(Value):
    recipe: Recipe
    precision: PoolPrecision
    images_in_a_shard: int


def fill_cache(site: Site, pool: Pool, recipe: Recipe, examples: list[Example]) -> None:
    """Has the site's pool segment and embed the `examples`. While it has no replica, the worker takes shards itself."""
    job = Job(recipe=recipe, precision=pool.precision, images_in_a_shard=SHARD_SIZE)
    manifest, shards = site.data.manifest.model_copy(update={"examples": examples}), -(-len(examples) // SHARD_SIZE)

    def describe(folder: Path) -> None:
        freeze(manifest, folder)
        write_whole(folder / JOB, job.model_dump_json())

    with pool.queue.posted(site.name, job.model_dump_json() + manifest.fingerprint(), shards, describe) as folder:
        while left := pool.queue.unsettled(folder):
            site.progress(done := shards - len(left), shards)
            if pool.queue.has_replicas():
                time.sleep(TICK)
            else:
                work_on(left[-1], site.cache, lambda: site.progress(done, shards))
                left[-1].settle()


def work_on(shard: Shard, cache: Cache, tick: Callable[[], None]) -> None:
    job = Job.model_validate_json((shard.job / JOB).read_text())
    data = Dataset(shard.job).scaled(job.recipe.scale)
    job.recipe.check_models()
    extractor = extractor_for(job.recipe.spec, job.precision)
    examples = data.manifest.examples[shard.number * job.images_in_a_shard :][: job.images_in_a_shard]
    for example in extractor.extracted(examples, data, cache, job.recipe.spec.reads_every_segment):
        tick()
        extractor.embeddings(example, data, cache)
