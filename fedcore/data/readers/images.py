"""Decodes an image file to upright 8-bit RGB, whatever its mode."""

import hashlib
import io
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedcore.data.readers.dicom import Dicom, is_dicom

# Pillow can open more, but some of those formats run a program to do it.
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM")
MAX_PIXELS, MAX_BYTES = 100_000_000, 2**30
TOO_LARGE = f"it has over {MAX_PIXELS // 10**6} million pixels; scale it down"
PHOTOMETRIC, WHITE_IS_ZERO = 262, 0  # a TIFF tag, and one of its values


class UnreadableImageError(ValueError):
    """The message is a reason that reads well after a file's name."""


class Picture(NamedTuple):
    digest: str  # of the file
    pixels: np.ndarray
    patient: str | None  # as DICOM names one


def read_image(path: Path) -> Picture:
    try:
        if not path.is_file():  # reading a pipe would never end
            raise UnreadableImageError("it is a broken link or not a plain file")
        if path.stat().st_size > MAX_BYTES:
            raise UnreadableImageError("the file is over 1 GiB; scale it down")
        content = path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(f"it cannot be read ({error.strerror})") from None
    return Picture(hashlib.sha256(content).hexdigest(), *_decoded(content))


def decode(content: bytes) -> np.ndarray:
    """(height, width, 3) bytes. Transparent areas become white, and a file with several pages gives its first."""
    return _decoded(content)[0]


def from_array(pixels: np.ndarray) -> np.ndarray:
    """A stored (height, width) or (height, width, channels) array of bytes as RGB."""
    return _rgb(Image.fromarray(pixels[..., 0] if pixels.ndim == 3 and pixels.shape[2] == 1 else pixels))


def from_pillow(image: Image.Image) -> np.ndarray:
    is_reversed = image.mode.startswith("I") and getattr(image, "tag_v2", {}).get(PHOTOMETRIC) == WHITE_IS_ZERO
    pixels = _rgb(ImageOps.exif_transpose(image))
    return 255 - pixels if is_reversed else pixels  # Pillow turns only the shallow ones round


def within(pixels: np.ndarray, longest_side: int) -> np.ndarray:
    image = Image.fromarray(pixels)
    image.thumbnail((longest_side, longest_side), Image.Resampling.BICUBIC)
    return np.asarray(image)


def jpeg(image: Image.Image, quality: int = 85) -> bytes:
    image.save(stream := io.BytesIO(), "JPEG", quality=quality)
    return stream.getvalue()


def _decoded(content: bytes) -> tuple[np.ndarray, str | None]:
    if not content:
        raise UnreadableImageError("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd metadata
            if is_dicom(content):
                return _from_dicom(Dicom(content))
            with Image.open(io.BytesIO(content), formats=FORMATS) as stored:
                _check_size(*stored.size)
                return from_pillow(stored), None
    except UnreadableImageError:
        raise
    except UnidentifiedImageError:
        raise UnreadableImageError("not a JPEG, PNG, TIFF, WebP, BMP, GIF, PPM or DICOM image") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(TOO_LARGE) from None
    except Exception as error:  # each decoder has its own ways to fail
        raise UnreadableImageError(f"the image is damaged ({' '.join(str(error).split())[:200]})") from None


def _from_dicom(file: Dicom) -> tuple[np.ndarray, str | None]:
    _check_size(*file.size)
    if fault := file.fault():
        raise UnreadableImageError(fault)
    return from_array(np.rint(255 * file.shades().clip(0, 1)).astype(np.uint8)), file.patient


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(TOO_LARGE)


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        image = Image.fromarray(_as_bytes(np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=0, neginf=0)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _as_bytes(deep: np.ndarray) -> np.ndarray:
    """Rescales to 8 bits by min-max, as scanners seldom use all 16. An 8-bit image saved in 16 is restored exactly."""
    for factor in (257, 256):
        if deep.min() >= 0 and deep.max() < 2**16 and not (deep % factor).any():
            return (deep / factor).astype(np.uint8)
    return np.rint((deep - deep.min()) * 255 / (np.ptp(deep) or 1)).astype(np.uint8)
