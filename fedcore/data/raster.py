"""`Raster`: a volume, or an image whose channels are not colours. Any other image is (height, width, 3) bytes."""

from typing import NamedTuple

import numpy as np

from fedcore.data.intensity import CLIPPED, DeepImage, IntensityScale

MAX_VOXELS = 2**29
# Values are kept up to this many times a raster's robust range, as a small bright lesion may lie wholly above it.
HEADROOM = 4
LOWEST_HOUNSFIELD = -1024
AIR = (-3100, -500)  # in Hounsfield units, with what scanners write outside their field of view


class Geometry(NamedTuple):
    """A raster's grid, once it is upright."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...]  # in millimetres. An image's is 1.
    channels: int


class Raster(NamedTuple):
    values: np.ndarray  # (x, y, z, channels) or (height, width, channels), in the file's own order and units
    affine: np.ndarray | None = None  # of a volume: from a voxel's index to millimetres right, forward and up (RAS)

    @property
    def geometry(self) -> Geometry:
        *shape, channels = (upright := self.upright()).values.shape
        spacing = np.ones(2) if upright.affine is None else np.linalg.norm(upright.affine[:3, :3], axis=0)
        return Geometry(tuple(shape), tuple(spacing.round(6).tolist()), channels)

    @property
    def has_absolute_values(self) -> bool:
        """Whether a value means the same in every example. Of volumes, that holds only for CT, known by its air."""
        return self.affine is None or bool(AIR[0] < np.nanquantile(self.values[::2, ::2], CLIPPED) < AIR[1])

    def without_padding(self) -> np.ndarray:
        """Its values, with a CT scanner's padding raised to the value of air, as it would otherwise widen the scale."""
        return self.values if self.affine is None else self.values.clip(min=LOWEST_HOUNSFIELD)

    def upright(self) -> "Raster":
        """The same voxels along the axes that run nearest to right, forward and up, however the file orders them."""
        if self.affine is None:
            return self
        from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

        turn = io_orientation(self.affine)
        return Raster(apply_orientation(self.values, turn), self.affine @ inv_ornt_aff(turn, self.values.shape[:3]))

    def as_stored(self, upright: np.ndarray) -> np.ndarray:
        """An array on the upright grid, in the order of this raster's file."""
        if self.affine is None:
            return upright
        from nibabel.orientations import apply_orientation, io_orientation, ornt_transform

        return apply_orientation(upright, ornt_transform(io_orientation(np.eye(4)), io_orientation(self.affine)))

    def levels(self, scale: IntensityScale | None) -> np.ndarray:
        """The upright values from 0 to 255, unrounded. Without a scale, that is each channel's robust range."""
        channels = []
        for values in np.moveaxis(self.upright().values, -1, 0):
            low, high = (scale.low, scale.high) if scale else DeepImage(values).robust_range() or (0, 1)
            channels.append((np.nan_to_num(values.astype(np.float32), nan=low) - low) / (high - low))
        return 255 * np.stack(channels, axis=-1).clip(0, 1 if scale else HEADROOM)

    def as_rgb(self, scale: IntensityScale | None = None) -> np.ndarray:
        """A picture of it. That of a volume is its middle slice."""
        values = self.upright().values
        return as_picture(Raster(plane_of(values) if values.ndim == 4 else values).levels(scale))


def plane_of(volume: np.ndarray, level: int | None = None) -> np.ndarray:
    """An upright volume's axial slice as radiologists view it: the front is up, and the patient's left on the right."""
    return volume[::-1, ::-1, volume.shape[2] // 2 if level is None else level].swapaxes(0, 1)


def as_picture(levels: np.ndarray) -> np.ndarray:
    """(height, width, 3) bytes. Three channels are colours, and any other number is averaged to grey."""
    shown = levels if levels.shape[2] == 3 else levels.astype(np.float32).mean(axis=2, keepdims=True).repeat(3, axis=2)
    return np.rint(shown).clip(max=255).astype(np.uint8)


def picture_of(prepared: np.ndarray, level: int | None = None) -> np.ndarray:
    """A picture of a model's input. That of a volume is one axial slice, by default the middle one."""
    return as_picture(plane_of(prepared, level) if prepared.ndim == 4 else prepared)


def in_words(shape: tuple[int, ...]) -> str:
    """A volume's sides, or an image's width and height."""
    return " × ".join(map(str, shape if len(shape) == 3 else shape[::-1]))


def kind_in_words(axes: int, channels: int | None) -> str:
    """The kind of input in words, such as "images of 5 channels". `channels` is None for colour and grey images."""
    if channels is None:
        return "images"
    return "volumes" if (axes, channels) == (3, 1) else f"{'volumes' if axes == 3 else 'images'} of {channels} channels"
