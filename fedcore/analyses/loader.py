"""Feeds a site's examples to a network: in training batches, with augmentation, or in one pass for inference.

This module imports torch, so import it lazily.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcore.analyses.augmentation import augmented, may_flip
from fedcore.analyses.edits import Cues, randomised
from fedcore.data.dataset import Rows
from fedcore.data.manifest import Example, Split
from fedcore.data.patients import patient_numbers
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.resampling import window_around
from fedcore.models.devices import copied_to
from fedcore.models.networks import Network
from fedcore.models.predicting import problem_of
from fedcore.protocol.site import Site
from fedcore.spec.train import Augmentation

ON_A_STRUCTURE = 1 / 3  # the share of a segmenter's windows that are centred on one, however small it is
Transform = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]  # of pixels from 0 to 1, and any masks


class Loader:
    """Batches of one split, by row. With a frozen backbone and no augmentation, it serves cached backbone features."""

    def __init__(
        self,
        network: Network,
        site: Site,
        split: Split,
        has_fixed_features: bool,
        augmentation: Augmentation | None = None,
        cues: Cues | None = None,
        transform: Transform | None = None,
    ) -> None:
        """Any `cues` are given to the images at random, before any augmentation. The user's `transform` comes last."""
        self._editors, self._transform = cues.editors(site, network.card) if cues else [], transform
        self._network, self._augmentation, self._site, card = network, augmentation, site, network.card
        preprocessing = card.preparation
        if augmentation and isinstance(preprocessing, ResizeCrop):
            preprocessing = preprocessing.uncropped()
        self._images, self._examples = site.data.labelled(split, card.classes, preprocessing)
        self.labels = problem_of(card).targets(self._examples, card.classes)
        self.patients = np.array(patient_numbers(self._examples))
        has_features = has_fixed_features and not (augmentation or cues or transform)
        self._features = _features(network, site, split, self._images) if has_features else None

    def __call__(self, rows: np.ndarray) -> Tensor:
        return self.logits(self.batch(rows)[0])

    def batch(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The inputs and the targets. A segmenter gets a random window of each example, and that part of its mask."""
        network, targets = self._network, copied_to(self._network.device, self.labels[rows])
        if self._features is not None:
            return copied_to(network.device, self._features[rows]), targets
        if network.card.segments:
            windows = np.stack([self._window(self._examples[row]) for row in rows])
            inputs, masks = self._varied(windows[..., :-1], copied_to(network.device, windows[..., -1]).long())
            assert masks is not None
            return inputs, masks
        images = self._images[rows]
        if self._editors:
            pairs = zip(images, (self._examples[row] for row in rows), strict=True)
            images = np.stack([randomised(image, one, self._editors, self._site.random) for image, one in pairs])
        return self._varied(images, None)[0], targets

    def logits(self, inputs: Tensor) -> Tensor:
        """The logits of the run's classes, for the inputs of a `batch`."""
        return self._network.of_classes(self.every_logit(inputs))

    def every_logit(self, inputs: Tensor) -> Tensor:
        return (self._network.after_backbone if self.serves_features else self._network)(inputs)

    @property
    def serves_features(self) -> bool:
        return self._features is not None

    def _varied(self, images: np.ndarray, masks: Tensor | None) -> tuple[Tensor, Tensor | None]:
        network, spec, card = self._network, self._augmentation, self._network.card
        if not (spec or self._transform):
            return network.inputs(images), masks
        with torch.autocast(network.device.type, enabled=False):  # 16 bits cannot address a pixel exactly
            pixels = network.pixels(images)
            if spec:
                flip = may_flip(spec, card.classes)
                pixels, masks = augmented(pixels, card.imaging.shape, spec, flip, self._site.random, masks)
            if self._transform:
                pixels, masks = self._transform(pixels[:, : len(card.mean)], masks)
        return network.normalised(pixels), masks

    def _window(self, example: Example) -> np.ndarray:
        card, random = self._network.card, self._site.random
        outlined = self._site.data.outlined(example, card.classes, card.resampling)
        mask = outlined[..., -1]
        if random.random() < ON_A_STRUCTURE and mask.any():
            places = np.flatnonzero(mask == random.choice(np.unique(mask[mask > 0])))
            return window_around(outlined, np.unravel_index(random.choice(places), mask.shape), card.imaging.shape)
        return window_around(outlined, random.integers(mask.shape), card.imaging.shape)


@torch.inference_mode()
def logits_of(
    network: Network, site: Site, split: Split, has_fixed_features: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Runs the model over a whole split, from the site's cache. Returns logits (examples, classes) and the labels."""
    labels = (loader := Loader(network, site, split, has_fixed_features)).labels
    logits = torch.empty(len(labels), len(network.card.classes), dtype=torch.float64, device=network.device)
    for rows in _inference_batches(network, site, len(labels)):
        logits[rows] = loader(np.arange(rows.start, rows.stop))
    return logits.cpu().numpy(), labels


def logits_by_example(
    network: Network, site: Site, examples: Sequence[Example]
) -> Iterator[tuple[Example, np.ndarray]]:
    """Runs the model over some examples, reading a batch at a time. Yields each with the logits of the classes."""
    card = network.card
    for rows in _inference_batches(network, site, len(examples)):
        logits = network.logits(np.stack([site.data.prepared(example, card.preparation) for example in examples[rows]]))
        yield from zip(examples[rows], logits[:, card.outputs], strict=True)


def _inference_batches(network: Network, site: Site, count: int) -> Iterator[slice]:
    for start in range(0, count, network.batch_size):
        site.progress(start, count)
        yield slice(start, min(start + network.batch_size, count))


def _features(network: Network, site: Site, split: Split, images: np.ndarray | Rows) -> np.ndarray:
    with torch.inference_mode():
        batches = (network.inputs(images[rows]) for rows in _inference_batches(network, site, len(images)))
        rows = (row for batch in batches for row in network.backbone(batch).cpu().numpy())
        return site.data.stored(["features", split], len(images), rows)
