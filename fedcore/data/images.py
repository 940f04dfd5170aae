"""Decodes an image file to upright 8-bit RGB, whatever its mode."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Pillow can open more, but some of those formats run a program to do it.
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM")


class UnreadableImageError(ValueError):
    """The message is a reason that reads well after a file's name."""


def decode(content: bytes) -> np.ndarray:
    """(height, width, 3) bytes. Transparent areas become white, and a file with several pages gives its first."""
    if not content:
        raise UnreadableImageError("the file is empty")
    try:
        with warnings.catch_warnings(), Image.open(io.BytesIO(content), formats=FORMATS) as stored:
            warnings.simplefilter("ignore")  # of odd metadata
            return _rgb(ImageOps.exif_transpose(stored))
    except UnidentifiedImageError:
        raise UnreadableImageError("not a JPEG, PNG, TIFF, WebP, BMP, GIF or PPM image") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError("too many pixels; scale it down") from None
    except Exception as error:  # each decoder has its own ways to fail
        raise UnreadableImageError(f"the image is damaged ({error})") from None


def from_array(pixels: np.ndarray) -> np.ndarray:
    """A stored (height, width) or (height, width, channels) array of bytes as RGB."""
    return _rgb(Image.fromarray(pixels[..., 0] if pixels.ndim == 3 and pixels.shape[2] == 1 else pixels))


def within(pixels: np.ndarray, longest_side: int) -> np.ndarray:
    image = Image.fromarray(pixels)
    image.thumbnail((longest_side, longest_side), Image.Resampling.BICUBIC)
    return np.asarray(image)


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, and scanners seldom use all 16 bits
        deep = np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=0, neginf=0)
        image = Image.fromarray(np.rint((deep - deep.min()) * 255 / (np.ptp(deep) or 1)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
