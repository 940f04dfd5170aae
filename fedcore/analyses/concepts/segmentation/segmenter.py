"""The segmenter that `concepts.segmenter` names, with the settings on which its masks depend."""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import cached_property, partial

import numpy as np

from fedcore.analyses.concepts.segmentation.masks import of_usable_size
from fedcore.models.devices import Precision, best_device
from fedcore.models.download import model_folder
from fedcore.models.foundation import catalogue, patch_segments, plugins
from fedcore.models.foundation.dinov2 import Embedder
from fedcore.spec.concepts import ConceptSpec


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
