"""DINOv2, with or without registers, which embeds a segment as a unit vector, or each patch of an image."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcore.data.preprocessing import ResizeCrop
from fedcore.models.devices import Precision, activation_type
from fedcore.models.foundation.catalogue import EmbedderConfig
from fedcore.models.foundation.loading import as_vision_tower, load_transformer, normalised, rows_of

BATCH = 32  # images
# On a CPU, a larger batch outgrows the memory that the allocator reuses, and takes half as long again in page faults.
PATCHES_PER_BATCH = 4096


class Embedder:
    def __init__(self, folder: Path, size: int, device: torch.device, precision: Precision) -> None:
        self._config = EmbedderConfig.of(folder)
        self._model = load_transformer(self._config.class_name, folder, device)
        self._framing, self._device = ResizeCrop(size=size, interpolation="bicubic"), device
        # int8 would move the vectors of a site that has it away from those of a site that has not.
        self._dtype = activation_type(precision)
        as_vision_tower(self._model, self._dtype)
        self.width: int = self._model.config.hidden_size
        self._patches = (size // self._model.config.patch_size) ** 2
        self._batch = BATCH if device.type == "cuda" else min(BATCH, max(1, PATCHES_PER_BATCH // self._patches))

    @torch.inference_mode()
    def __call__(self, images: list[np.ndarray]) -> np.ndarray:
        """The L2-normalised embeddings, of shape (images, width)."""
        if not images:
            return np.empty((0, self.width), np.float32)
        vectors = rows_of(lambda some: self._outputs(some).pooler_output, images, self._batch, self._device)
        return torch.nn.functional.normalize(vectors.float()).cpu().numpy()

    @torch.inference_mode()
    def patches(self, images: list[np.ndarray]) -> np.ndarray:
        """The patch tokens in float16, of shape (images, patches, width), row by row."""
        tokens = rows_of(lambda some: self._outputs(some).last_hidden_state, images, self._batch, self._device)
        return tokens[:, -self._patches :].half().contiguous().cpu().numpy()

    def _outputs(self, images: list[np.ndarray]) -> Any:
        resized = np.stack([self._framing(image) for image in images])
        inputs = normalised(resized, self._config.mean, self._config.std, self._device).to(self._dtype)
        return self._model(pixel_values=inputs)
