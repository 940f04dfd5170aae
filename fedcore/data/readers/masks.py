"""Tells a segmentation mask from the images among which it lies: by its name, and then by its pixels."""

import re

import numpy as np

WORDS = re.compile(
    r"(?<![a-z])(masks?|seg|segs|segm|segmentations?|gt|ground[ _-]?truths?|labels?|annotations?|trimaps?)(?![a-z])",
    re.IGNORECASE,
)
# With each channel reduced to 8 levels, MAX_SHADES colours cover MIN_SHARE of a mask, even in a JPEG file.
MAX_SHADES, MIN_SHARE = 4, 0.9
IS_A_MASK = "it is a segmentation mask, by its name and its few colours"


def is_named_as_mask(path: str) -> bool:
    return bool(WORDS.search(path))


def looks_like_a_mask(pixels: np.ndarray) -> bool:
    """Whether nearly all of an RGB image is flat areas of a few colours."""
    is_flat = (np.abs(np.diff(pixels.astype(np.int16), axis=1)) <= 1).all(axis=2)
    shades = np.bincount(((pixels >> 5) @ np.array([64, 8, 1])).ravel())
    return bool(is_flat.sum() >= 0.7 * is_flat.size and np.sort(shades)[-MAX_SHADES:].sum() >= MIN_SHARE * shades.sum())
