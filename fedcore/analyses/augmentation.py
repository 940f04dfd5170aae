"""Augmentation, which resamples a whole batch at once on the training device. This module imports torch."""

import re
from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from fedcore.models.devices import copied_to
from fedcore.spec.train import Augmentation

LUMA = (0.299, 0.587, 0.114)
MIRRORING_CHANGES = re.compile(
    r"\d+|[^\W\d]|zero|one|two|three|four|five|six|seven|eight|nine|(.*[\W_])?(left|right)([\W_].*)?", re.IGNORECASE
)


def may_flip(spec: Augmentation, classes: Sequence[str]) -> bool:
    """Unless the spec decides, images are flipped only if no class is a number, a letter, "left" or "right".

    A mask's only structure has a number that says nothing.
    """
    if spec.flip is not None:
        return spec.flip
    return list(classes) == ["1"] or not any(map(MIRRORING_CHANGES.fullmatch, classes))


def augmented(
    pixels: Tensor,
    shape: Sequence[int],
    spec: Augmentation,
    flip: bool,
    random: np.random.Generator,
    masks: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Random crops, flips, rotations, shifts and colour jitter. Points outside the image become black background.

    It maps (images, channels, ...) to (images, channels, *shape), both from 0 to 1. Any `masks` move with them.
    """
    views = copied_to(pixels.device, _views(len(pixels), shape, spec, flip, random), pixels.dtype)
    grid = affine_grid(views, [*pixels.shape[:2], *shape], False)
    pixels = grid_sample(pixels, grid, align_corners=False)
    if masks is not None:
        masks = grid_sample(masks[:, None].float(), grid, "nearest", align_corners=False)[:, 0].long()
    jitter = random.uniform(-1, 1, (3, len(pixels), *[1] * (pixels.ndim - 1)))
    brightness, contrast, saturation = copied_to(pixels.device, 1 + spec.colour * jitter, pixels.dtype)
    axes = tuple(range(2, pixels.ndim))
    white = pixels.amax(dim=axes, keepdim=True).clamp(min=1)  # a raster's brightest values may lie above 1

    def bounded(values: Tensor) -> Tensor:
        return values.clamp(min=0).minimum(white)

    pixels = bounded(pixels * brightness)
    pixels = bounded(_grey(pixels).mean(dim=axes, keepdim=True).lerp(pixels, contrast))
    return bounded(_grey(pixels).lerp(pixels, saturation)), masks


def _views(count: int, shape: Sequence[int], spec: Augmentation, flip: bool, random: np.random.Generator) -> np.ndarray:
    """Random affine matrices from output to input coordinates, which span -1 to 1 and name the last axis first.

    A volume turns within its axial plane, and is mirrored from left to right.
    """
    side = np.sqrt(random.uniform(spec.crop, 1, count))
    angle = np.radians(spec.rotation * random.uniform(-1, 1, count))
    mirror = random.choice([1, -1 if flip else 1], count)
    places, shifts = random.uniform(-1, 1, (2, len(shape), count))
    x, y, *z = (1 - side) * places + 2 * spec.shift * side * shifts
    cos, sin, aspect = side * np.cos(angle), side * np.sin(angle), shape[1] / shape[0]
    if not z:
        return np.array([[mirror * cos, -sin / aspect, x], [mirror * sin * aspect, cos, y]]).transpose(2, 0, 1)
    none = np.zeros(count)
    rows = [[side, none, none, z[0]], [none, cos, mirror * sin / aspect, y], [none, -sin * aspect, mirror * cos, x]]
    return np.array(rows).transpose(2, 0, 1)


def _grey(pixels: Tensor) -> Tensor:
    """Channels that are not colours have no grey, and so keep their saturation."""
    if pixels.shape[1:2] != (3,) or pixels.ndim != 4:
        return pixels
    return (pixels * copied_to(pixels.device, LUMA, pixels.dtype)[:, None, None]).sum(dim=1, keepdim=True)
