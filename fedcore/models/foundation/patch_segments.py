"""Segments from DINOv2's patch tokens: an image's patches are clustered, and each cluster is a segment.

Such a segment need not be in one piece or have an outline, so it can be hair, four dark corners or both lungs. SAM2
finds few of those.
"""

import math

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.ndimage import gaussian_filter, label

SIDE = 224  # of the embedder's input
SEGMENTS = 7  # of an image, at most
SMOOTHING = 0.6  # in patches. In a plain area, DINOv2's tokens show the pattern of its position embedding.
MIN_PIECE = 2  # patches


def segments_of(tokens: np.ndarray, height: int, width: int) -> np.ndarray:
    """One image's (patches, features) to (masks, height, width) booleans, by Ward's clustering."""
    grid = _smoothed(tokens)
    points = grid.reshape(tokens.shape)
    clusters = fcluster(linkage(points, "ward"), SEGMENTS, "maxclust")
    means = _unit(np.array([points[clusters == one].mean(axis=0) for one in np.unique(clusters)]))
    cosines = [Image.fromarray(grid @ mean).resize((width, height), Image.Resampling.BILINEAR) for mean in means]
    masks = np.array(cosines).argmax(axis=0) == np.arange(len(means))[:, None, None]
    return np.array([_without_specks(mask, MIN_PIECE * mask.size / len(points)) for mask in masks])


def mean_tokens(tokens: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Each mask's embedding: the mean of the tokens that it covers, as a unit vector."""
    side = len(grid := _smoothed(tokens))
    shares = [Image.fromarray(mask.astype(np.float32)).resize((side, side), Image.Resampling.BOX) for mask in masks]
    return _unit(np.array(shares).reshape(-1, side * side) @ grid.reshape(tokens.shape)).astype(np.float32)


def _smoothed(tokens: np.ndarray) -> np.ndarray:
    grid = _unit(tokens.astype(np.float32)).reshape(side := math.isqrt(len(tokens)), side, -1)
    return _unit(gaussian_filter(grid, (SMOOTHING, SMOOTHING, 0)))


def _without_specks(mask: np.ndarray, min_pixels: float) -> np.ndarray:
    pieces, _ = label(mask)
    return mask & (np.bincount(pieces.ravel()) >= min_pixels)[pieces]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
