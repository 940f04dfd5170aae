"""How a site's images reach the part of a network that still changes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedcore.data.manifest import Split
from fedcore.federation.site import Site
from fedcore.models.networks import Network
from fedcore.spec.train import Augmentation
from fedcore.training.augmentation import augmented, may_flip

Forward = Callable[[np.ndarray], Tensor]  # from some rows of a split to their logits for the run's classes


def feed(
    network: Network, site: Site, split: Split, has_fixed_features: bool, augmentation: Augmentation | None = None
) -> tuple[Forward, np.ndarray]:
    """With the split's labels."""
    card = network.card
    how = card.framing.uncropped() if augmentation else card.preparation
    images, labels = site.data.labelled(split, card.classes, how)
    if has_fixed_features and not augmentation:
        features = _features(network, site, split, images)

        def from_features(rows: np.ndarray) -> Tensor:
            return network.after_backbone(torch.tensor(features[rows], device=network.device))[:, card.outputs]

        return from_features, labels

    def from_images(rows: np.ndarray) -> Tensor:
        if not augmentation:
            return network(network.inputs(images[rows]))[:, card.outputs]
        with torch.autocast(network.device.type, enabled=False):  # 16 bits are too few for a pixel's place
            flip = may_flip(augmentation, card.classes)
            pixels = augmented(network.pixels(images[rows]), card.framing.size, augmentation, flip, site.random)
        return network(network.normalised(pixels))[:, card.outputs]

    return from_images, labels


@torch.inference_mode()
def logits_of(network: Network, site: Site, split: Split, has_fixed_features: bool) -> tuple[np.ndarray, np.ndarray]:
    """(images, the run's classes), and the labels."""
    forward, labels = feed(network, site, split, has_fixed_features)
    logits = np.empty((len(labels), len(network.card.classes)))
    for start in range(0, len(labels), network.batch_size):
        site.progress(start, len(labels))
        rows = np.arange(start, min(start + network.batch_size, len(labels)))
        logits[rows] = forward(rows).cpu().numpy()
    return logits, labels


def _features(network: Network, site: Site, split: Split, images: np.ndarray) -> np.ndarray:
    with torch.inference_mode():
        rows = (row for batch in network.batches(images) for row in network.backbone(batch).cpu().numpy())
        return site.data.stored(["features", split], len(images), rows)
