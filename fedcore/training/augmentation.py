"""Random crops, flips, turns, shifts and colours. A whole batch is resampled once, on the device that trains."""

import re
from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from fedcore.spec.train import Augmentation

LUMA = (0.299, 0.587, 0.114)
MIRRORING_CHANGES = re.compile(
    r"\d+|[^\W\d]|zero|one|two|three|four|five|six|seven|eight|nine|(.*[\W_])?(left|right)([\W_].*)?", re.IGNORECASE
)


def may_flip(spec: Augmentation, classes: Sequence[str]) -> bool:
    return not any(map(MIRRORING_CHANGES.fullmatch, classes)) if spec.flip is None else spec.flip


def augmented(pixels: Tensor, size: int, spec: Augmentation, flip: bool, random: np.random.Generator) -> Tensor:
    """(images, 3, side, side) to (images, 3, size, size), both from 0 to 1. What comes from outside is black."""
    views = pixels.new_tensor(_views(len(pixels), spec, flip, random))
    pixels = grid_sample(pixels, affine_grid(views, [len(pixels), 3, size, size], False), align_corners=False)
    brightness, contrast, saturation = pixels.new_tensor(
        1 + spec.colour * random.uniform(-1, 1, (3, len(pixels), 1, 1, 1))
    )
    pixels = (pixels * brightness).clamp(0, 1)
    pixels = _grey(pixels).mean(dim=(2, 3), keepdim=True).lerp(pixels, contrast).clamp(0, 1)
    return _grey(pixels).lerp(pixels, saturation).clamp(0, 1)


def _views(count: int, spec: Augmentation, flip: bool, random: np.random.Generator) -> np.ndarray:
    """(count, 2, 3): where in the image, which spans -1 to 1, each point of the result lies."""
    side = np.sqrt(random.uniform(spec.crop, 1, count))
    angle = np.radians(spec.rotation * random.uniform(-1, 1, count))
    mirror = random.choice([1, -1 if flip else 1], count)
    x, y = (1 - side) * random.uniform(-1, 1, (2, count)) + 2 * spec.shift * side * random.uniform(-1, 1, (2, count))
    cos, sin = side * np.cos(angle), side * np.sin(angle)
    return np.array([[mirror * cos, -sin, x], [mirror * sin, cos, y]]).transpose(2, 0, 1)


def _grey(pixels: Tensor) -> Tensor:
    return (pixels * pixels.new_tensor(LUMA)[:, None, None]).sum(dim=1, keepdim=True)
