"""Image-text models ("CLIP"): SigLIP through transformers, and any CLIP that open_clip reads."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from fedcore.core.errors import InputError
from fedcore.data.preprocessing import ResizeCrop
from fedcore.models.devices import Precision, activation_type
from fedcore.models.foundation.catalogue import OPEN_CLIP_FILES
from fedcore.models.foundation.loading import as_vision_tower, load_transformer, normalised, rows_of

BATCH = 16


class ImageText(ABC):
    scale: float  # a cosine times this is a logit
    _framing: ResizeCrop
    _mean: Sequence[float]
    _std: Sequence[float]

    def __init__(self, device: torch.device, precision: Precision) -> None:
        self._device, self._dtype = device, activation_type(precision)

    @torch.inference_mode()
    def images(self, images: list[np.ndarray]) -> np.ndarray:
        """The L2-normalised embeddings of one image or more."""
        vectors = rows_of(lambda some: self._see(self._inputs(some)), images, BATCH, self._device)
        return normalize(vectors.float()).cpu().numpy()

    def in_place(self, image: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """The embedding of the whole image, followed by that of each mask's place in it, with the rest dimmed."""
        return self.images([image, *(np.where(mask[..., None], image, image // 4) for mask in masks)])

    @torch.inference_mode()
    def texts(self, texts: list[str]) -> np.ndarray:
        vectors = [self._read(texts[start : start + BATCH]) for start in range(0, len(texts), BATCH)]
        return normalize(torch.cat(vectors).float()).cpu().numpy()

    def _inputs(self, images: list[np.ndarray]) -> Tensor:
        resized = np.stack([self._framing(image) for image in images])
        return normalised(resized, self._mean, self._std, self._device).to(self._dtype)

    @abstractmethod
    def _see(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def _read(self, texts: list[str]) -> Tensor: ...


class Siglip(ImageText):
    _mean = _std = (0.5, 0.5, 0.5)

    def __init__(self, folder: Path, device: torch.device, precision: Precision) -> None:
        from transformers import SiglipTokenizer

        super().__init__(device, precision)
        self._model = load_transformer("SiglipModel", folder, device)
        self._tokenizer = SiglipTokenizer.from_pretrained(folder)
        self._framing = ResizeCrop(size=self._model.config.vision_config.image_size, interpolation="bicubic")
        self.scale = self._model.logit_scale.exp().item()
        # It never takes int8, whose vectors had a cosine of only 0.8 to 0.9 to these.
        as_vision_tower(self._model.vision_model, self._dtype)

    @torch.inference_mode()
    def in_place(self, image: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """SigLIP pools its patches by attention, so one pass serves all masks: each pools only its own patches."""
        tower = self._model.vision_model
        seen = tower(pixel_values=self._inputs([image]))
        vectors, side = [seen.pooler_output], math.isqrt(seen.last_hidden_state.shape[1])
        for mask in torch.tensor(masks, dtype=torch.float32, device=self._device):
            shares = adaptive_avg_pool2d(mask[None], side).ravel()
            vectors.append(tower.head(seen.last_hidden_state[:, shares >= shares.max() / 2]))
        return normalize(torch.cat(vectors).float()).cpu().numpy()

    def _see(self, inputs: Tensor) -> Tensor:
        return self._model.vision_model(pixel_values=inputs).pooler_output

    def _read(self, texts: list[str]) -> Tensor:
        # SigLIP was trained on full-length padding, with no mask.
        tokens = self._tokenizer(texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt")
        return self._model.text_model(input_ids=tokens["input_ids"].to(self._device)).pooler_output


class OpenClip(ImageText):
    def __init__(self, folder: Path, device: torch.device) -> None:
        import open_clip

        super().__init__(device, "float32")
        name = f"local-dir:{folder}"
        try:
            self._model = open_clip.create_model(name, device=device, require_pretrained=True).eval()
            self._tokenizer = open_clip.get_tokenizer(name)
        except Exception as error:  # a damaged or foreign file fails in many ways
            raise InputError(f"{folder} does not load in open_clip: {error}") from error
        recipe = open_clip.get_model_preprocess_cfg(self._model)
        interpolation = "bilinear" if recipe["interpolation"] == "bilinear" else "bicubic"  # as open_clip chooses
        self._framing = ResizeCrop(size=int(np.max(recipe["size"])), interpolation=interpolation)
        self._mean, self._std = recipe["mean"], recipe["std"]
        self.scale = self._model.logit_scale.exp().item()

    def _see(self, inputs: Tensor) -> Tensor:
        return self._model.encode_image(inputs)

    def _read(self, texts: list[str]) -> Tensor:
        return self._model.encode_text(self._tokenizer(texts).to(self._device))


def load_image_text(folder: Path, device: torch.device, precision: Precision) -> ImageText:
    return OpenClip(folder, device) if (folder / OPEN_CLIP_FILES[0]).exists() else Siglip(folder, device, precision)
