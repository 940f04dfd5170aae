"""The deletion metric (Petsiuk et al. 2018): mask an image cell by cell, and follow the explained class's probability.

The area under that curve is low if the first cells mattered. It is also low for an unconfident model, so faithfulness
compares it with the area for the same cells in a random order.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from fedcore.analyses.attribution.base import Saliency, pixel_cells
from fedcore.models.networks import Network
from fedcore.models.predicting import problem_of


class Deletion(NamedTuple):
    """The deletion scores, with one number for each image."""

    area: np.ndarray  # most salient first: lower is better
    faithfulness: np.ndarray  # the area in a random order, less `area`: higher is better


def deletion(network: Network, images: np.ndarray, saliency: Saliency, steps: int, digests: Iterable[str]) -> Deletion:
    """Scores each image's map. The image's digest seeds its random order, which is thus the same in every round."""
    shape, cells = images.shape[1:-1], saliency.maps[0].size
    cell_of_pixel = pixel_cells(shape, saliency.maps.shape[1:])
    cells_deleted = np.unique(np.linspace(0, cells, steps + 1).round())[1:-1].reshape(-1, *[1] * len(shape))
    blank, areas = _masked_probabilities(network, images[0], np.ones((1, *shape), bool))[0], []
    for image, probabilities, label, heatmap, digest in zip(images, *saliency, digests, strict=True):
        random = np.random.default_rng(int(digest, 16))
        orders = np.argsort(-heatmap.ravel(), kind="stable"), random.permutation(cells)
        masks = np.concatenate([order.argsort()[cell_of_pixel] < cells_deleted for order in orders])
        curves, shares = (
            _masked_probabilities(network, image, masks)[:, label],
            masks.mean(axis=tuple(range(1, masks.ndim))),
        )
        areas.append(
            [
                np.trapezoid([probabilities[label], *curve, blank[label]], [0, *share, 1])
                for curve, share in zip(np.split(curves, 2), np.split(shares, 2), strict=True)
            ]
        )
    salient_first, at_random = np.array(areas).T
    return Deletion(salient_first, at_random - salient_first)


@torch.inference_mode()
def _masked_probabilities(network: Network, image: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """(masks, classes). Masked pixels take the model's mean colour, which is 0 after normalisation."""
    inputs = network.inputs(image[None])
    batches = torch.tensor(masks[:, None], device=inputs.device).split(network.batch_size)
    logits = torch.cat([network(torch.where(batch, 0, inputs)) for batch in batches])
    return problem_of(network.card).predict(logits[:, network.card.outputs]).probabilities
