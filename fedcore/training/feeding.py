"""How a site's images reach the part of a network that still changes."""

import numpy as np
import torch
from torch import Tensor

from fedcore.data.manifest import Split
from fedcore.federation.site import Site
from fedcore.models.networks import Network
from fedcore.spec.train import Augmentation
from fedcore.training.augmentation import augmented, may_flip


class Feed:
    def __init__(
        self,
        network: Network,
        site: Site,
        split: Split,
        has_fixed_features: bool,
        augmentation: Augmentation | None = None,
    ) -> None:
        self._network, self._augmentation, self._random, card = network, augmentation, site.random, network.card
        how = card.framing.uncropped() if augmentation else card.preparation
        self._images, self.labels = site.data.labelled(split, card.classes, how)
        has_features = has_fixed_features and not augmentation
        self._features = _features(network, site, split, self._images) if has_features else None

    def __call__(self, rows: np.ndarray) -> Tensor:
        return self.logits(self.inputs(rows))

    def inputs(self, rows: np.ndarray) -> Tensor:
        network, augmentation = self._network, self._augmentation
        if self._features is not None:
            return torch.tensor(self._features[rows], device=network.device)
        if not augmentation:
            return network.inputs(self._images[rows])
        with torch.autocast(network.device.type, enabled=False):  # 16 bits are too few for a pixel's place
            size, flip = network.card.framing.size, may_flip(augmentation, network.card.classes)
            pixels = augmented(network.pixels(self._images[rows]), size, augmentation, flip, self._random)
        return network.normalised(pixels)

    def logits(self, inputs: Tensor) -> Tensor:
        """For the run's classes."""
        network = self._network
        return (network if self._features is None else network.after_backbone)(inputs)[:, network.card.outputs]


@torch.inference_mode()
def logits_of(network: Network, site: Site, split: Split, has_fixed_features: bool) -> tuple[np.ndarray, np.ndarray]:
    """(images, the run's classes), and the labels."""
    labels = (feed := Feed(network, site, split, has_fixed_features)).labels
    logits = np.empty((len(labels), len(network.card.classes)))
    for start in range(0, len(labels), network.batch_size):
        site.progress(start, len(labels))
        rows = np.arange(start, min(start + network.batch_size, len(labels)))
        logits[rows] = feed(rows).cpu().numpy()
    return logits, labels


def _features(network: Network, site: Site, split: Split, images: np.ndarray) -> np.ndarray:
    with torch.inference_mode():
        rows = (row for batch in network.batches(images) for row in network.backbone(batch).cpu().numpy())
        return site.data.stored(["features", split], len(images), rows)
