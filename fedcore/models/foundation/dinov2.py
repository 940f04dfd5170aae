"""DINOv2, with or without registers, which embeds a segment as a unit vector, or each patch of an image."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcore.data.preprocessing import ResizeCrop
from fedcore.models.devices import Precision, activation_type
from fedcore.models.foundation.catalogue import EmbedderConfig
from fedcore.models.foundation.loading import as_vision_tower, load_transformer, normalised

BATCH = 32


class Embedder:
    def __init__(self, folder: Path, size: int, device: torch.device, precision: Precision) -> None:
        self._config = EmbedderConfig.of(folder)
        self._model = load_transformer(self._config.class_name, folder, device)
        self._framing, self._device = ResizeCrop(size=size, interpolation="bicubic"), device
        # int8 would move the vectors of a site that has it away from those of a site that has not.
        self._dtype = activation_type(precision)
        as_vision_tower(self._model, self._dtype)
        self.width: int = self._model.config.hidden_size

    @torch.inference_mode()
    def __call__(self, images: list[np.ndarray]) -> np.ndarray:
        """The L2-normalised embeddings, of shape (images, width)."""
        vectors = [torch.empty(0, self.width), *(one.pooler_output.float().cpu() for one in self._outputs(images))]
        return torch.nn.functional.normalize(torch.cat(vectors)).numpy()

    @torch.inference_mode()
    def patches(self, images: list[np.ndarray]) -> np.ndarray:
        """The patch tokens in float16, of shape (images, patches, width), row by row."""
        count = (self._framing.size // self._model.config.patch_size) ** 2
        return torch.cat([one.last_hidden_state[:, -count:].half().cpu() for one in self._outputs(images)]).numpy()

    def _outputs(self, images: list[np.ndarray]) -> Iterator[Any]:
        for start in range(0, len(images), BATCH):
            resized = np.stack([self._framing(image) for image in images[start : start + BATCH]])
            inputs = normalised(resized, self._config.mean, self._config.std, self._device).to(self._dtype)
            yield self._model(pixel_values=inputs)
