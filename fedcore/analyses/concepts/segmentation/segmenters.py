"""The segmenter that an Experiment names: SAM2, SLIC superpixels or a plug-in."""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import cached_property, partial

import numpy as np

from fedcore.analyses.concepts.segmentation.masks import large_enough
from fedcore.models.devices import Precision, best_device
from fedcore.models.download import model_folder
from fedcore.models.foundation import plugins
from fedcore.models.foundation.catalogue import AT_ONCE, QUALITIES
from fedcore.spec.concepts import ConceptSpec


class Segmenter:
    """Turns images into masks. Its model is loaded at the first call."""

    def __init__(self, spec: ConceptSpec, precision: Precision) -> None:
        self._name, self._model, self._device = spec.segmenter, spec.models.segmenter, best_device()
        self._quality = QUALITIES[spec.quality]
        if spec.points_per_side:
            self._quality = replace(self._quality, points_per_side=spec.points_per_side, prompts=None)
        self._precision: Precision = precision if self._quality.approximate else "float32"
        self.at_once = AT_ONCE[self._device.type]

    def __call__(self, images: list[np.ndarray]) -> list[np.ndarray]:
        """For each image, its masks (segments, height, width)."""
        return list(map(large_enough, self._segment(images)))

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
        if plugins.is_plugin(self._name):
            return partial(plugins.segmented, self._name)
        from fedcore.models.foundation.sam2.meta import MetaSegmenter

        return MetaSegmenter(model_folder(self._model), self._device)
