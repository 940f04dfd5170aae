"""`Resample`: the preprocessing for volumes, for images of any shape or channels, and for segmentation."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from pydantic import Field

from fedcore.core.errors import InputError
from fedcore.core.values import Value
from fedcore.data.intensity import IntensityScale
from fedcore.data.raster import MAX_VOXELS, Raster, in_words, kind_in_words

Content = np.ndarray | Raster  # an array is (height, width, 3) bytes
Side = Annotated[int, Field(ge=1, le=8192)]


class Resample(Value):
    """Resamples an example to a model's grid.

    The result has its channels last, with black at 0 and white at 255. It is bytes for a picture, and float16 for a
    raster, whose brightest values may exceed 255.
    """

    shape: tuple[Side, ...] = Field(min_length=2, max_length=3)  # of the network's input, which is one window
    channels: int | None = None  # of rasters. Without it, the model reads pictures.
    is_grey: bool = False
    spacing: tuple[Annotated[float, Field(gt=0)], ...] = ()  # of a volume's working grid, in millimetres
    resize: tuple[Side, ...] = ()  # an image's working grid: its shorter side, or height and width. By default `shape`.
    scale: IntensityScale | None = None

    @property
    def reads(self) -> str:
        return kind_in_words(len(self.shape), self.channels)

    @property
    def slides(self) -> bool:
        """Whether an example may take several windows."""
        return bool(self.spacing or self.resize)

    def __call__(self, content: Content) -> np.ndarray:
        """The whole example in one window, for a classifier. A volume that is too large shrinks, and none is cut."""
        grid = np.array(self.grid_for(content))
        fitted = np.maximum(1, grid / max(1, *(grid / self.shape))).round().astype(int).tolist()
        return padded(self._resampled(content, fitted), self.shape)

    def on_grid(self, content: Content) -> np.ndarray:
        """The example on the working grid, from which a segmenter takes its windows."""
        return self._resampled(content, self.grid_for(content))

    def grid_for(self, content: Content) -> tuple[int, ...]:
        """The shape of the example's working grid."""
        if (found := kind_of(content)) != self.reads:
            raise InputError(f"The model reads {self.reads}, and was given {found}.")
        shape, spacing, _ = (content if isinstance(content, Raster) else Raster(content)).geometry
        if self.spacing:
            sides = np.multiply(shape, spacing) / self.spacing
        elif len(self.resize) == 1:
            sides = np.multiply(shape, self.resize[0] / min(shape))
        else:
            return self.resize or self.shape
        if sides.prod() > MAX_VOXELS:
            raise InputError(f"An example of {in_words(shape)} is too large on the model's grid. Check its spacing.")
        return tuple(sides.round().clip(min=1).astype(int).tolist())

    def _resampled(self, content: Content, grid: Sequence[int]) -> np.ndarray:
        if not isinstance(content, Raster):
            image = Image.fromarray(content).convert("L" if self.is_grey else "RGB")
            return np.asarray(image.resize((grid[1], grid[0]), Image.Resampling.BILINEAR).convert("RGB"))
        levels = content.levels(self.scale)
        if levels.shape[:-1] != tuple(grid):
            from skimage.transform import resize

            levels = resize(levels, grid, order=1, mode="edge", preserve_range=True)
        return levels.astype(np.float16)


def kind_of(content: Content) -> str:
    is_raster = isinstance(content, Raster)
    return kind_in_words(content.values.ndim - 1, content.values.shape[-1]) if is_raster else "images"  # type: ignore[union-attr]


def nearest(labels: np.ndarray, grid: Sequence[int]) -> np.ndarray:
    """A label map resampled to another grid over the same extent, by nearest neighbour."""
    places = (((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(labels.shape, grid, strict=True))
    return labels[np.ix_(*places)]


def padded(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The array, padded evenly with zeros so that its first axes are at least as long as `shape`."""
    lacking = [max(0, side - own) for side, own in zip(shape, array.shape, strict=False)]
    return np.pad(array, [(n // 2, n - n // 2) for n in lacking] + [(0, 0)] * (array.ndim - len(shape)))


def window_around(array: np.ndarray, centre: ArrayLike, shape: Sequence[int]) -> np.ndarray:
    """The window of this shape that lies inside the array and nearest to `centre`. A smaller array is padded."""
    starts = np.clip(
        np.subtract(centre, np.array(shape) // 2), 0, np.subtract(array.shape[: len(shape)], shape).clip(0)
    )
    return padded(array[tuple(slice(start, start + side) for start, side in zip(starts, shape, strict=True))], shape)
