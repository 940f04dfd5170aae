"""Decodes an image file to upright 8-bit RGB, whatever its format and depth. A volume is read as a raster."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from fedcore.data.intensity import IntensityScale
from fedcore.data.raster import Raster
from fedcore.data.readers.bitmaps import decode_bitmap, rgb_of
from fedcore.data.readers.decoder_process import DECODER_PROCESS
from fedcore.data.readers.decoding import Decoded, Frames, UnreadableImageError, failing_with_a_reason
from fedcore.data.readers.dicom import decode_dicom, is_dicom
from fedcore.data.readers.tiff import decode_tiff, is_tiff
from fedcore.data.readers.volumes import is_volume, read_volume

MAX_BYTES = 2**30


class Picture(NamedTuple):
    """An image file as it was read."""

    digest: str  # of the file
    pixels: np.ndarray
    patient: str | None  # as DICOM names one
    series: str | None = None  # the SeriesInstanceUID of a DICOM slice that has a position
    is_deep: bool = False  # do its pixels depend on an intensity scale?
    raster: Raster | None = None  # if `pixels` only show one

    @classmethod
    def of(cls, digest: str, found: Decoded, scale: IntensityScale | None = None) -> Self:
        raster = found.image if isinstance(found.image, Raster) else None
        return cls(digest, found.as_rgb(scale), found.patient, found.series, found.is_deep, raster)

    @property
    def content(self) -> np.ndarray | Raster:
        return self.raster or self.pixels


def read_image(path: Path, frames: Frames | None = None, scale: IntensityScale | None = None) -> Picture:
    """Reads a file or a series' folder, with the arguments of `decode`."""
    with reading_file(path):
        if is_volume(path):
            return Picture.of(*read_volume(path), scale)
        content = path.read_bytes()
    return Picture.of(hashlib.sha256(content).hexdigest(), decoded(content, frames), scale)


@contextmanager
def reading_file(path: Path) -> Iterator[None]:
    """Refuses a path that is not a plain file or is too large, and gives a failure to read it as a reason."""
    try:
        if not (path.is_file() or path.is_dir()):  # reading a pipe would never end
            raise UnreadableImageError("it is a broken link or not a plain file")
        if path.stat().st_size > MAX_BYTES:
            raise UnreadableImageError("the file is over 1 GiB; scale it down")
        yield
    except OSError as error:
        raise UnreadableImageError(f"it cannot be read ({error.strerror})") from None


def decode(content: bytes, frames: Frames | None = None, scale: IntensityScale | None = None) -> np.ndarray:
    """An image file's pixels as (height, width, 3) bytes.

    Args:
        content: The file's bytes.
        frames: Which frame of a volume or a film to read. Without it, one whose frames differ is refused.
        scale: For a deep image. Without it, each is on a scale of its own.
    """
    return decoded(content, frames).as_rgb(scale)


def decoded(content: bytes, frames: Frames | None = None, is_mask: bool = False) -> Decoded:
    """The image before any intensity scale is applied.

    Transparent areas become white. With `is_mask` they become black, which is a mask's background.
    """
    if not content:
        raise UnreadableImageError("the file is empty")
    if is_dicom(content):  # first, as its preamble may be a TIFF header
        return DECODER_PROCESS.run(partial(decode_dicom, content, frames))
    if is_tiff(content):
        return DECODER_PROCESS.run(partial(decode_tiff, content, frames, is_mask))
    with failing_with_a_reason():
        return decode_bitmap(content, frames, is_mask)


def from_array(pixels: np.ndarray) -> np.ndarray:
    """A stored (height, width) or (height, width, channels) array of bytes as RGB."""
    return rgb_of(Image.fromarray(pixels[..., 0] if pixels.ndim == 3 and pixels.shape[2] == 1 else pixels))


def within(pixels: np.ndarray, longest_side: int) -> np.ndarray:
    """The image, shrunk if need be so that no side exceeds `longest_side`."""
    image = Image.fromarray(pixels)
    image.thumbnail((longest_side, longest_side), Image.Resampling.BICUBIC)
    return np.asarray(image)


def jpeg(image: Image.Image, quality: int = 85) -> bytes:
    image.save(stream := io.BytesIO(), "JPEG", quality=quality)
    return stream.getvalue()
