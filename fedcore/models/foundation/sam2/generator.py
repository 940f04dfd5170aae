"""SAM2's automatic mask generator: prompt at grid points, keep the confident and stable masks, and drop duplicates.

Most points of a grid lie on a few large objects, and find those repeatedly. So prompts are chosen by farthest-point
sampling over the encoder's features and position (Gonzalez 1985). A stamp on a retina is unlike the rest of the image,
and so is prompted early.
"""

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

SMALL = 0.1  # of the image. Points inside larger masks are still tried: a stamp may lie on a retina.
PLACE = 3.0  # what crossing the image adds to a distance. Features lie about 1 from their mean.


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
        decode = ImageDecoder(self._decoder, features)
        found, confidences = [], []
        waiting = self._points(features)
        while len(waiting):
            batch, waiting = waiting[: self._batch], waiting[self._batch :]
            masks, confidence = _stable(*decode(batch, self._quality.predicted_iou), (height, width))
            found.append(masks)
            confidences.append(confidence)
            if self._quality.approximate:
                settled = masks[masks.sum(dim=(1, 2)) < SMALL * height * width].any(dim=0)
                waiting = waiting[~settled[(waiting[:, 1] * height).long(), (waiting[:, 0] * width).long()]]
        masks = torch.cat(found)
        return masks[nms(_boxes(masks), torch.cat(confidences), BOX_OVERLAP)].cpu().numpy()

    def _points(self, features: ImageFeatures) -> Tensor:
        quality = self._quality
        if quality.prompts:
            return most_unlike(features, quality.points_per_side, quality.prompts)
        points = grid(quality.points_per_side).to(features.coarse.device)
        # Each batch is spread over the image, so that what it finds spares later points.
        return points[np.random.default_rng(0).permutation(len(points))] if quality.approximate else points


def most_unlike(features: ImageFeatures, side: int, count: int) -> Tensor:
    """Chooses (count, 2) of the side × side grid points, by farthest-point sampling."""
    points = grid(side).to(features.coarse.device)
    looks = torch.cat([_on_the_grid(features.coarse, side), _on_the_grid(features.middle, side)], dim=1) / 2**0.5
    described = torch.cat([looks, PLACE * points], dim=1)
    return points[farthest_first(torch.cdist(described, described).cpu().numpy(), count)]


def farthest_first(distances: np.ndarray, count: int) -> list[int]:
    """Farthest-point sampling that starts at the most central point."""
    order, nearest = [int(distances.sum(axis=1).argmin())], np.full(len(distances), np.inf)
    while len(order) < count:
        nearest = np.minimum(nearest, distances[order[-1]])
        order.append(int(nearest.argmax()))
    return order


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


def _on_the_grid(features: Tensor, side: int) -> Tensor:
    """(points, channels), centred, with a mean squared length of 1."""
    cells = F.adaptive_avg_pool2d(features.float().permute(2, 0, 1), side).flatten(1).T
    cells = cells - cells.mean(dim=0)
    return cells / cells.square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
