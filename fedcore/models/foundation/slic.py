"""Superpixels at three scales, as in ACE (Ghorbani et al. 2019): the quick alternative to SAM2."""

import numpy as np
from skimage.segmentation import slic

SCALES = (15, 50, 80)


def superpixels(image: np.ndarray) -> np.ndarray:
    """(height, width, 3) bytes to (masks, height, width) booleans."""
    maps = [slic(image, n_segments=count, compactness=20, sigma=1) for count in SCALES]
    return np.concatenate([labels == np.unique(labels)[:, None, None] for labels in maps])
