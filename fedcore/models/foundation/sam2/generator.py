"""SAM2's automatic mask generator: prompt at grid points, keep the confident and stable masks, and drop duplicates."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from fedcore.models.devices import Precision, activation_type
from fedcore.models.foundation.catalogue import BOX_OVERLAP, STABILITY, Quality
from fedcore.models.foundation.loading import load_transformer
from fedcore.models.foundation.sam2.decoder import ImageDecoder, PointDecoder, grid
from fedcore.models.foundation.sam2.encoder import ImageEncoder, ImageFeatures
from fedcore.models.foundation.sam2.prompts import most_unlike, screened


class Sam2Segmenter:
    def __init__(
        self, folder: Path, quality: Quality, device: torch.device, precision: Precision, at_once: int = 1
    ) -> None:
        model = load_transformer("Sam2Model", folder, device)
        self._quality, self._at_once = quality, at_once
        self._encoder = ImageEncoder(model, quality.input_size, precision)
        self._decoder = PointDecoder(model, quality.input_size, activation_type(precision))
        # On a CPU, a batch of points should fit the cache. A GPU is only waited for between batches.
        self._batch = (256 if device.type == "cuda" else 16) * 512**2 // quality.input_size**2
        self._screened_at_once = 1024 if device.type == "cuda" else 64

    @torch.inference_mode()
    def __call__(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Maps each image's (height, width, 3) bytes to (masks, height, width) booleans, the most confident first."""
        masks = []
        for start in range(0, len(images), self._at_once):
            some = list(images[start : start + self._at_once])
            # Always a full batch: another shape may choose other kernels, which round differently.
            encoded = self._encoder(some + some[-1:] * (self._at_once - len(some)))
            masks += [self._masks(own, *image.shape[:2]) for image, own in zip(some, encoded, strict=False)]
        return masks

    def _masks(self, features: ImageFeatures, height: int, width: int) -> np.ndarray:
        decode, quality, found = ImageDecoder(self._decoder, features), self._quality, []
        points = grid(quality.points_per_side).to(features.coarse.device)
        if quality.prompts:
            points = most_unlike(features, quality.points_per_side, quality.prompts)
        if quality.approximate:
            points = screened(decode, points, len(features.coarse), quality.predicted_iou, self._screened_at_once)
        if not len(points):
            return np.zeros((0, height, width), bool)
        for batch in points.split(self._batch):
            decoded = decode(batch, quality.predicted_iou)
            found.append(_stable(decoded.as_images(), decoded.iou, (height, width)))
        masks, confidence = map(torch.cat, zip(*found, strict=True))
        return masks[nms(_boxes(masks), confidence, BOX_OVERLAP)].cpu().numpy()


def _stable(logits: Tensor, confidence: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    logits = F.interpolate(logits[:, None], size, mode="bilinear")[:, 0]
    core, reach = (logits > 1).sum(dim=(1, 2)), (logits > -1).sum(dim=(1, 2))
    stable = core / reach >= STABILITY  # an empty mask gives NaN, and goes too
    return (logits > 0)[stable], confidence[stable]


def _boxes(masks: Tensor) -> Tensor:
    """(masks, 4) as left, top, right and bottom pixel. torchvision's masks_to_boxes lists every pixel of each."""
    columns, rows = masks.view(torch.uint8).amax(dim=1), masks.view(torch.uint8).amax(dim=2)
    first = [line.argmax(dim=1) for line in (columns, rows)]
    last = [line.shape[1] - 1 - line.flip(1).argmax(dim=1) for line in (columns, rows)]
    return torch.stack(first + last, dim=1).float()
