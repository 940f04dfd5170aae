"""How a predicted mask compares with the true one: their confusion matrix, and the distances between their surfaces."""

from collections.abc import Sequence

import numpy as np


def overlaps(examples: int, structures: int) -> np.ndarray:
    """A blank record for each example. A distance stays NaN if it is not measured, or a mask lacks its structure."""
    size = structures + 1
    fields = [("confusion", np.int64, (size, size)), ("hd95", float, (structures,)), ("assd", float, (structures,))]
    records = np.zeros(examples, [*fields, ("loss", float)])
    records["hd95"] = records["assd"] = np.nan
    return records


def overlap_of(
    true: np.ndarray, predicted: np.ndarray, structures: int, loss: float = 0, spacing: Sequence[float] | None = None
) -> np.ndarray:
    """The record of two label maps, as an array of one. The distances take a `spacing`, and are in its units."""
    record, size = overlaps(1, structures), structures + 1
    cells = true.ravel().astype(np.int32) * size + predicted.ravel()
    record["confusion"], record["loss"] = (confusion := np.bincount(cells, minlength=size**2).reshape(size, size)), loss
    for index in np.flatnonzero(np.minimum(confusion.sum(axis=0), confusion.sum(axis=1))[1:]) if spacing else ():
        there, back = _surface_distances(true == index + 1, predicted == index + 1, spacing or ())
        record["hd95"][0, index] = max(np.percentile(there, 95), np.percentile(back, 95))
        record["assd"][0, index] = np.concatenate([there, back]).mean()
    return record


def _surface_distances(one: np.ndarray, other: np.ndarray, spacing: Sequence[float]) -> list[np.ndarray]:
    """From each point of either surface to the nearest point of the other."""
    from scipy.ndimage import binary_erosion, distance_transform_edt, find_objects

    (box,) = find_objects((one | other).view(np.uint8))
    surfaces = [mask[box] ^ binary_erosion(mask[box]) for mask in (one, other)]
    return [distance_transform_edt(~to, spacing)[start] for start, to in (surfaces, surfaces[::-1])]
