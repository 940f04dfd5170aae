"""From an image to its segments and their embeddings, through the site's cache.

A model is loaded only when something is not cached. Each image goes through a model on its own, so a result does not
depend on which other images were cached.
"""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from fedcore.concepts.segments import isolated, large_enough
from fedcore.data.dataset import Dataset
from fedcore.data.images import within
from fedcore.data.manifest import Example
from fedcore.federation.cache import Cache
from fedcore.models.catalogue import weight_files
from fedcore.models.compute import Precision, best_device, quickest_precision
from fedcore.models.embedder import Embedder
from fedcore.models.image_text import ImageText, load_image_text
from fedcore.models.sam2.settings import QUALITIES, Quality
from fedcore.models.weights import file_digest
from fedcore.spec.experiment import ConceptSpec

WORKING_SIZE = 384  # the longest side at which masks are kept
METHOD = 1  # raise it when a change here or in the models gives other masks or vectors for the same settings


class Extractor:
    def __init__(self, spec: ConceptSpec, precision: Precision | None = None) -> None:
        self._spec, self._files, self._device = spec, weight_files(spec), best_device()
        self._precision = precision or quickest_precision(self._device)

    def masks(self, example: Example, data: Dataset, cache: Cache) -> np.ndarray:
        """(segments, height, width), at the size of `working_image`."""
        key = [data.manifest.look_of(example), self._mask_settings]
        return cache.array("masks", key, lambda: large_enough(self._segmenter(working_image(example, data))))

    def views(self, example: Example, data: Dataset, cache: Cache) -> list[np.ndarray]:
        image = working_image(example, data)
        return [isolated(image, mask, self._spec.isolate) for mask in self.masks(example, data, cache)]

    def embeddings(self, example: Example, data: Dataset, cache: Cache) -> np.ndarray:
        key = [*self._view_key(example, data, self._spec.models.embedder), self._spec.embed_size]
        return cache.array("embeddings", key, lambda: self._embedder(self.views(example, data, cache)))

    def class_chances(self, example: Example, classes: list[str], data: Dataset, cache: Cache) -> np.ndarray:
        """For an image with one segment or more: each segment's softmax over the class names, at its own class."""
        model, prompts = self._spec.models.image_text, [f"a photo of a {name.replace('_', ' ')}" for name in classes]
        text_key = [METHOD, self._digest(model), prompts]
        texts = cache.array("texts", text_key, lambda: self._image_text.scale * self._image_text.texts(prompts))
        key = self._view_key(example, data, model)
        logits = (
            cache.array("image-text", key, lambda: self._image_text.images(self.views(example, data, cache))) @ texts.T
        )
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds[:, classes.index(example.label)] / odds.sum(axis=1)

    def _view_key(self, example: Example, data: Dataset, model: str) -> list[object]:
        look = data.manifest.look_of(example)
        return [look, self._mask_settings, self._spec.isolate, self._digest(model), self._precision]

    @cached_property
    def _mask_settings(self) -> list[object]:
        spec = self._spec
        if spec.segmenter == "slic":
            return [METHOD, "slic"]
        tuning = [*astuple(self._quality), self._sam2_precision] if spec.segmenter == "sam2" else []
        return [METHOD, spec.segmenter, self._digest(spec.models.segmenter), *tuning]

    @property
    def _quality(self) -> Quality:
        quality = QUALITIES[self._spec.quality]
        return replace(quality, points_per_side=self._spec.points_per_side or quality.points_per_side)

    @property
    def _sam2_precision(self) -> Precision:
        return self._precision if self._quality.approximate else "float32"

    @cached_property
    def _segmenter(self) -> Callable[[np.ndarray], np.ndarray]:
        if self._spec.segmenter == "slic":
            from fedcore.models.slic import superpixels

            return superpixels
        folder = self._folder(self._spec.models.segmenter)
        if self._spec.segmenter == "sam2-meta":
            from fedcore.models.sam2.meta import MetaSegmenter

            return MetaSegmenter(folder, self._device)
        from fedcore.models.sam2.generator import Sam2Segmenter

        return Sam2Segmenter(folder, self._quality, self._device, self._sam2_precision)

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self._folder(self._spec.models.embedder), self._spec.embed_size, self._device, self._precision)

    @cached_property
    def _image_text(self) -> ImageText:
        return load_image_text(self._folder(self._spec.models.image_text), self._device, self._precision)

    def _folder(self, model: str) -> Path:
        return self._files[model].parent

    def _digest(self, model: str) -> str:
        return file_digest(self._files[model])


@lru_cache(maxsize=1)
def extractor_for(spec: ConceptSpec, precision: Precision | None) -> Extractor:
    """The sites of one process share one copy of the models."""
    return Extractor(spec, precision)


def working_image(example: Example, data: Dataset) -> np.ndarray:
    return within(data.image(example), WORKING_SIZE)
