"""Runs a segmenter over a whole image or volume, in sliding windows. This module imports torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedcore.core.errors import FedcoreError
from fedcore.data.raster import Raster
from fedcore.data.resampling import Content, padded, window_around
from fedcore.models.classifier import ModelConfig
from fedcore.models.networks import Network

OVERLAP = 0.5


@torch.inference_mode()
def logits_on_grid(network: Network, image: np.ndarray) -> Tensor:
    """Maps an example on its working grid to (logits, *grid). Overlapping windows count most at their centres."""
    window, grid = network.card.imaging.shape, image.shape[:-1]
    inputs = network.inputs(padded(image, window)[None])
    if inputs.shape[2:] == window:
        logits = network(inputs)
    else:
        from monai.inferers import sliding_window_inference

        logits = sliding_window_inference(
            inputs, window, network.batch_size, network, OVERLAP, "gaussian", device="cpu"
        )
    if not logits.isfinite().all():
        raise FedcoreError("The model has diverged: its outputs are not finite. Lower train.learningRate.")
    starts = ((whole - side) // 2 for whole, side in zip(logits.shape[2:], grid, strict=True))
    return logits[0, :, *(slice(start, start + side) for start, side in zip(starts, grid, strict=True))].cpu()


def label_map(logits: Tensor, shape: Sequence[int]) -> np.ndarray:
    """The most probable class on a grid of that shape. The classes are enlarged in turn, so that a large scan fits."""
    best, found = torch.full(tuple(shape), -torch.inf), torch.zeros(tuple(shape), dtype=torch.uint8)
    for index, own in enumerate(logits):
        own = interpolate(own[None, None], tuple(shape), mode="bilinear" if len(shape) == 2 else "trilinear")[0, 0]
        found[own > best] = index
        best = best.maximum(own)
    return found.numpy()


def window_on(image: np.ndarray, where: np.ndarray, card: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
    """The window of an example that lies amid some of its pixels, and which of its own pixels those are."""
    places = np.argwhere(where) if where.any() else np.array([where.shape]) // 2
    centre = places[np.square(places - np.median(places, axis=0)).sum(axis=1).argmin()]
    return window_around(image, centre, card.imaging.shape), window_around(where, centre, card.imaging.shape)


def mask_of(network: Network, content: Content) -> np.ndarray:
    """An input's mask on its own grid, upright: 0 for the background, and the model's classes from 1."""
    shape = content.geometry.shape if isinstance(content, Raster) else content.shape[:2]
    return label_map(logits_on_grid(network, network.card.resampling.on_grid(content)), shape)
