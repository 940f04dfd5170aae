"""Feeds a site's examples to a network: in training batches, with augmentation, or in one pass for inference.

Augmentation resamples a whole batch at once, on the training device. This module imports torch, so import it lazily.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from fedcore.analyses.edits import Cues, randomised
from fedcore.data.manifest import Example, Split
from fedcore.data.patients import patient_numbers
from fedcore.models.networks import Network
from fedcore.models.predicting import problem_of
from fedcore.protocol.site import Site
from fedcore.spec.train import Augmentation

LUMA = (0.299, 0.587, 0.114)
MIRRORING_CHANGES = re.compile(
    r"\d+|[^\W\d]|zero|one|two|three|four|five|six|seven|eight|nine|(.*[\W_])?(left|right)([\W_].*)?", re.IGNORECASE
)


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
    ) -> None:
        """Any `cues` are given to the images at random, before any augmentation."""
        self._editors = cues.editors(site, network.card) if cues else []
        self._network, self._augmentation, self._random, card = network, augmentation, site.random, network.card
        preprocessing = card.framing.uncropped() if augmentation else card.preparation
        self._images, self._examples = site.data.labelled(split, card.classes, preprocessing)
        self.labels = problem_of(card).targets(self._examples, card.classes)
        self.patients = np.array(patient_numbers(self._examples))
        has_features = has_fixed_features and not (augmentation or cues)
        self._features = _features(network, site, split, self._images) if has_features else None

    def __call__(self, rows: np.ndarray) -> Tensor:
        return self.logits(self.inputs(rows))

    def inputs(self, rows: np.ndarray) -> Tensor:
        network, augmentation = self._network, self._augmentation
        if self._features is not None:
            return torch.tensor(self._features[rows], device=network.device)
        images = self._images[rows]
        if self._editors:
            pairs = zip(images, (self._examples[row] for row in rows), strict=True)
            images = np.stack([randomised(image, example, self._editors, self._random) for image, example in pairs])
        if not augmentation:
            return network.inputs(images)
        with torch.autocast(network.device.type, enabled=False):  # 16 bits cannot address a pixel exactly
            size, flip = network.card.framing.size, may_flip(augmentation, network.card.classes)
            pixels = augmented(network.pixels(images), size, augmentation, flip, self._random)
        return network.normalised(pixels)

    def logits(self, inputs: Tensor) -> Tensor:
        """The logits of the run's classes, for a batch from `inputs`."""
        network = self._network
        return (network if self._features is None else network.after_backbone)(inputs)[:, network.card.outputs]


@torch.inference_mode()
def logits_of(
    network: Network, site: Site, split: Split, has_fixed_features: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Runs the model over a whole split, from the site's cache. Returns logits (examples, classes) and the labels."""
    labels = (loader := Loader(network, site, split, has_fixed_features)).labels
    logits = np.empty((len(labels), len(network.card.classes)))
    for rows in _inference_batches(network, site, len(labels)):
        logits[rows] = loader(np.arange(rows.start, rows.stop)).cpu().numpy()
    return logits, labels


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


def may_flip(spec: Augmentation, classes: Sequence[str]) -> bool:
    """Unless the spec decides, images are flipped only if no class is a number, a letter, "left" or "right"."""
    return not any(map(MIRRORING_CHANGES.fullmatch, classes)) if spec.flip is None else spec.flip


def augmented(pixels: Tensor, size: int, spec: Augmentation, flip: bool, random: np.random.Generator) -> Tensor:
    """Random crops, flips, rotations, shifts and colour jitter. Points outside the image become black.

    It maps (images, 3, side, side) to (images, 3, size, size), both from 0 to 1.
    """
    views = pixels.new_tensor(_views(len(pixels), spec, flip, random))
    pixels = grid_sample(pixels, affine_grid(views, [len(pixels), 3, size, size], False), align_corners=False)
    jitter = random.uniform(-1, 1, (3, len(pixels), 1, 1, 1))
    brightness, contrast, saturation = pixels.new_tensor(1 + spec.colour * jitter)
    pixels = (pixels * brightness).clamp(0, 1)
    pixels = _grey(pixels).mean(dim=(2, 3), keepdim=True).lerp(pixels, contrast).clamp(0, 1)
    return _grey(pixels).lerp(pixels, saturation).clamp(0, 1)


def _views(count: int, spec: Augmentation, flip: bool, random: np.random.Generator) -> np.ndarray:
    """Random affine matrices (count, 2, 3) from output to input coordinates, which span -1 to 1."""
    side = np.sqrt(random.uniform(spec.crop, 1, count))
    angle = np.radians(spec.rotation * random.uniform(-1, 1, count))
    mirror = random.choice([1, -1 if flip else 1], count)
    x, y = (1 - side) * random.uniform(-1, 1, (2, count)) + 2 * spec.shift * side * random.uniform(-1, 1, (2, count))
    cos, sin = side * np.cos(angle), side * np.sin(angle)
    return np.array([[mirror * cos, -sin, x], [mirror * sin, cos, y]]).transpose(2, 0, 1)


def _grey(pixels: Tensor) -> Tensor:
    return (pixels * pixels.new_tensor(LUMA)[:, None, None]).sum(dim=1, keepdim=True)


def _features(network: Network, site: Site, split: Split, images: np.ndarray) -> np.ndarray:
    with torch.inference_mode():
        batches = (network.inputs(images[rows]) for rows in _inference_batches(network, site, len(images)))
        rows = (row for batch in batches for row in network.backbone(batch).cpu().numpy())
        return site.data.stored(["features", split], len(images), rows)
