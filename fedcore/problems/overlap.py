"""How a predicted mask compares with the true one: their confusion matrix, and the distances between their surfaces."""

from collections.abc import Sequence

import numpy as np


def overlaps(examples: int, structures: int) -> np.ndarray:
    """A blank overlap record for each example. A distance stays NaN unless it is measured for that structure."""
    size = structures + 1
    fields = [("confusion", np.int64, (size, size)), ("hd95", float, (structures,)), ("assd", float, (structures,))]
    records = np.zeros(examples, [*fields, ("loss", float)])
    records["hd95"] = records["assd"] = np.nan
    return records


def overlap_of(
    true: np.ndarray, predicted: np.ndarray, structures: int, loss: float = 0, spacing: Sequence[float] | None = None
) -> np.ndarray:
    """The overlap record of two label maps, as an array of length 1.

    Surface distances are measured only if a `spacing` is given, and are in its units.
    """
    record, size = overlaps(1, structures), structures + 1
    cells = true.ravel().astype(np.int32) * size + predicted.ravel()
    confusion = np.bincount(cells, minlength=size**2).reshape(size, size)
    record["confusion"], record["loss"] = confusion, loss
    if not spacing:
        return record
    is_in_both = np.logical_and(confusion.any(axis=0), confusion.any(axis=1))
    for index in np.flatnonzero(is_in_both[1:]):
        there, back = _surface_distances(true == index + 1, predicted == index + 1, spacing)
        record["hd95"][0, index] = max(np.percentile(there, 95), np.percentile(back, 95))
        record["assd"][0, index] = np.concatenate([there, back]).mean()
    return record


def _surface_distances(one: np.ndarray, other: np.ndarray, spacing: Sequence[float]) -> list[np.ndarray]:
    """The distances from each point of either mask's surface to the nearest point of the other's."""
    from scipy.ndimage import binary_erosion, distance_transform_edt, find_objects

    (box,) = find_objects((one | other).view(np.uint8))
    surfaces = [mask[box] ^ binary_erosion(mask[box]) for mask in (one, other)]
    return [distance_transform_edt(~to, spacing)[start] for start, to in (surfaces, surfaces[::-1])]
