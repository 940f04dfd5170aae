"""Deletion (Petsiuk et al. 2018): paint an image over, cell by cell, and follow the explained class's probability.

The area under that curve is low if the first cells mattered. It is also low for an unsure model, so faithfulness sets
it against the area for the same cells in a random order.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from fedcore.analyses.attribution.gradcam import Explained
from fedcore.models.networks import Network


class Deletion(NamedTuple):
    """Each has one number for each image."""

    area: np.ndarray  # most salient first: lower is better
    faithfulness: np.ndarray  # the area in a random order, less that: higher is better


def deletion(
    network: Network, framed: np.ndarray, explained: Explained, steps: int, digests: Iterable[str]
) -> Deletion:
    """An image's random order comes from its digest, so it is the same in every round."""
    size, side = framed.shape[1], explained.maps.shape[1]
    along = np.arange(size) * side // size
    cell_of_pixel = along[:, None] * side + along
    cells_gone = np.unique(np.linspace(0, side**2, steps + 1).round())[1:-1]
    of_blank, areas = _chances(network, framed[0], np.ones((1, size, size), bool))[0], []
    for image, chances, label, saliency, digest in zip(framed, *explained, digests, strict=True):
        random = np.random.default_rng(int(digest, 16))
        orders = np.argsort(-saliency.ravel(), kind="stable"), random.permutation(side**2)
        masks = np.concatenate([order.argsort()[cell_of_pixel] < cells_gone[:, None, None] for order in orders])
        curves, shares = _chances(network, image, masks)[:, label], masks.mean(axis=(1, 2))
        areas.append(
            [
                np.trapezoid([chances[label], *curve, of_blank[label]], [0, *share, 1])
                for curve, share in zip(np.split(curves, 2), np.split(shares, 2), strict=True)
            ]
        )
    salient_first, at_random = np.array(areas).T
    return Deletion(salient_first, at_random - salient_first)


@torch.inference_mode()
def _chances(network: Network, image: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """(masks, classes). Once normalised, the model's mean colour is 0."""
    inputs = network.inputs(image[None])
    batches = torch.tensor(masks[:, None], device=inputs.device).split(network.batch_size)
    logits = torch.cat([network(torch.where(batch, 0, inputs)) for batch in batches])
    return logits[:, network.card.outputs].double().softmax(dim=1).cpu().numpy()
