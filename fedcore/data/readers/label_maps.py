"""Reads a segmentation mask as a label map: 0 for the background, and a code for each structure.

A structure is named by its number or, in a mask in colour, by its colour, as in #ff0000.
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedcore.data.intensity import DeepImage
from fedcore.data.raster import Raster, in_words
from fedcore.data.readers.decoding import UnreadableImageError
from fedcore.data.readers.images import decoded, reading_file
from fedcore.data.readers.volumes import is_volume, read_volume

MAX_STRUCTURES = 200
WHITE = 255
COLOUR = 2**24  # added to the code of a colour, which keeps it apart from the greys
MAX_SHADES = 8  # a picture with more, of which few are far from black and white, has blurred edges
MAX_MISALIGNMENT = 0.5  # in voxels, between the corners of a mask and of its volume


class LabelMap(NamedTuple):
    digest: str  # of its file
    codes: np.ndarray  # upright
    affine: np.ndarray | None = None

    def names(self) -> list[str]:
        codes = np.unique(self.codes[self.codes > 0]).tolist()
        if len(codes) > MAX_STRUCTURES:
            raise UnreadableImageError(
                f"it has over {MAX_STRUCTURES} different values; save it with one for each class"
            )
        return list(map(_name_of, codes))

    def indices(self, names: Mapping[str, str], classes: Sequence[str]) -> np.ndarray:
        """Each pixel's index in `classes`, from 1. A structure that `names` maps to none of them is background, 0."""
        places, found = {name: place for place, name in enumerate(classes, 1)}, np.zeros(self.codes.shape, np.uint8)
        for code in np.unique(self.codes[self.codes > 0]).tolist():
            found[self.codes == code] = places.get(names.get(_name_of(code), ""), 0)
        return found

    def check_covers(self, image: np.ndarray | Raster) -> None:
        """Raises unless it lies on the image's own grid. A mask that is stretched to fit would teach wrong outlines."""
        upright = image.upright() if isinstance(image, Raster) else Raster(image)
        if self.codes.shape != (shape := upright.values.shape[:-1]):
            raise UnreadableImageError(
                f"it is {in_words(self.codes.shape)} and its image {in_words(shape)}; save both at one size"
            )
        if self.affine is not None and upright.affine is not None:
            corners = np.array(np.meshgrid(*((0, side) for side in shape), 1)).reshape(4, -1)
            if np.abs(np.linalg.solve(upright.affine, self.affine @ corners) - corners).max() > MAX_MISALIGNMENT:
                raise UnreadableImageError("its header puts it elsewhere than its image; save it with the image's")


def read_label_map(path: Path) -> LabelMap:
    with reading_file(path):
        if is_volume(path):
            digest, found = read_volume(path)
            return label_map_of(digest, found.image)
        content = path.read_bytes()
    return label_map_of(hashlib.sha256(content).hexdigest(), decoded(content, is_mask=True).image)


def label_map_of(digest: str, image: np.ndarray | DeepImage | Raster) -> LabelMap:
    if isinstance(image, np.ndarray):
        return LabelMap(digest, _of_picture(image))
    values, affine = image.upright() if isinstance(image, Raster) else (np.atleast_3d(image.values), None)
    if values.shape[-1] > 1:
        raise UnreadableImageError(f"it has {values.shape[-1]} channels; save it with one number for each class")
    codes = np.rint(values[..., 0])
    if not ((np.abs(values[..., 0] - codes) < 1e-3) & (codes >= 0) & (codes < COLOUR)).all():
        raise UnreadableImageError("it holds fractions or negative numbers; save it with a whole number for each class")
    return LabelMap(digest, codes.astype(np.int32), affine)


def _of_picture(pixels: np.ndarray) -> np.ndarray:
    """The codes of an RGB mask. A binary mask that was smoothed or saved as JPEG is thresholded at mid-grey."""
    brightest = pixels.max(axis=2)
    between, lit = ((brightest >= 32) & (brightest < 224)).sum(), (brightest >= 224).sum()
    is_grey = np.ptp(pixels, axis=2) == 0
    if len(np.unique(brightest)) > MAX_SHADES and between < lit and np.ptp(pixels, axis=2).max() < 32:
        return np.where(brightest > WHITE // 2, WHITE, 0)
    return np.where(is_grey, brightest, COLOUR + pixels @ np.array([2**16, 2**8, 1]))


def _name_of(code: int) -> str:
    return str(code) if code < COLOUR else f"#{code - COLOUR:06x}"
