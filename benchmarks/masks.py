import numpy as np


def best_overlaps(wanted: np.ndarray, found: np.ndarray) -> np.ndarray:
    """For each wanted mask, its IoU with the found mask that fits it best."""
    pixels = wanted.shape[1] * wanted.shape[2]
    rows, columns = wanted.reshape(-1, pixels).astype(np.float32), found.reshape(-1, pixels).astype(np.float32)
    shared = rows @ columns.T
    return (shared / (rows.sum(axis=1)[:, None] + columns.sum(axis=1) - shared)).max(axis=1, initial=0)
