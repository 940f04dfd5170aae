"""Decodes the formats that Pillow reads, upright and with all of their bits."""

import io
import sys
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageFile, ImageOps, ImageSequence, UnidentifiedImageError

from fedcore.data.intensity import DeepImage, IntensityScale
from fedcore.data.readers.decoding import TOO_LARGE, Decoded, Frames, UnreadableImageError, check_size, frame_index

# Pillow can open more, but some of those formats run a program to do it.
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM")
ANIMATED = ("PNG", "WEBP", "GIF")  # a JPEG's further pictures are previews and depth maps
PHOTOMETRIC, WHITE_IS_ZERO, SAMPLE_FORMAT, UNSIGNED = 262, 0, 339, (1,)  # TIFF tags, and one value of each
OTHER_ORDER = "B" if sys.byteorder == "little" else "L"  # the opposite of this machine's byte order, N in Pillow
# Pillow keeps the high byte of a 16-bit colour sample. Read in the other byte order, that is the low one.
LOW_BYTES = {
    f"{mode};16{order}": f"{mode};16{other}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, other in (("B", "L"), ("L", "B"), ("N", OTHER_ORDER))
}
GREY_AND_ALPHA = "LA;16B"


def decode_bitmap(content: bytes, frames: Frames | None, is_mask: bool = False) -> Decoded:
    with _opened(content) as image:
        count = getattr(image, "n_frames", 1) if image.format in ANIMATED else 1
        index = frame_index(count, frames, _each_frame(image))
    return Decoded(read_frame(content, index, is_mask))


def read_frame(content: bytes, index: int, is_mask: bool = False) -> np.ndarray | DeepImage:
    """One upright frame. Pillow has no mode for 16-bit colour, so its high and low bytes are read separately."""
    with _opened(content, index) as image:
        if (layout := _layout_of(image)) == GREY_AND_ALPHA:
            return from_samples(_bytes_as(image, "RGBA").view(">u2"), is_mask=is_mask)
        if layout not in LOW_BYTES:
            return from_pillow(image, is_mask)
        with _opened(content, index) as again:
            samples = _bytes_as(image, layout).astype(np.uint16) << 8 | _bytes_as(again, LOW_BYTES[layout])
        return from_samples(samples, is_mask=is_mask)


def from_pillow(image: Image.Image, is_mask: bool = False) -> np.ndarray | DeepImage:
    """An upright image as RGB bytes, or as a deep image if it has over 8 bits."""
    tags, image = dict(getattr(image, "tag_v2", {})), ImageOps.exif_transpose(image)
    if not image.mode.startswith(("I", "F")):
        return rgb_of(image, "black" if is_mask else "white")
    samples = np.asarray(image)
    if tags and image.mode == "I" and tags.get(SAMPLE_FORMAT, UNSIGNED) == UNSIGNED:  # Pillow has only signed 32 bits
        samples = samples.view(np.uint32)
    return from_samples(samples, is_inverted=tags.get(PHOTOMETRIC) == WHITE_IS_ZERO)


def from_samples(samples: np.ndarray, is_inverted: bool = False, is_mask: bool = False) -> np.ndarray | DeepImage:
    """A deep image from grey or RGB samples, with or without alpha.

    An 8-bit picture that was saved in 16 bits comes back as the RGB bytes that it was.
    """
    samples = np.atleast_3d(samples.astype(samples.dtype.newbyteorder("="), copy=False))
    opacity = _opacity(samples[..., -1]) if samples.shape[2] in (2, 4) else None
    if is_mask and opacity is not None:
        samples, opacity = samples * (opacity >= 0.5)[..., None], None
    values = samples[..., :3] if samples.shape[2] > 2 else samples[..., 0]
    image = DeepImage(values, is_inverted, opacity=opacity)
    for factor in (257, 256) if values.min() >= 0 and values.max() < 2**16 else ():
        if not (values % np.int32(factor)).any():
            return image.as_rgb(IntensityScale(low=0, high=255 * factor))
    return image


def rgb_of(image: Image.Image, background: str = "white") -> np.ndarray:
    """(height, width, 3) bytes, with transparent areas in the `background` colour."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _opacity(alpha: np.ndarray) -> np.ndarray:
    """From 0 to 1. Of whole numbers, the top 8 bits count."""
    return (alpha if alpha.dtype.kind == "f" else alpha // (np.iinfo(alpha.dtype).max // 256 + 1) / 255).clip(0, 1)


def _opened(content: bytes, index: int = 0) -> ImageFile.ImageFile:
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        raise UnreadableImageError("not a JPEG, PNG, TIFF, WebP, BMP, GIF, PPM or DICOM image") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(TOO_LARGE) from None
    image.seek(index)
    check_size(*image.size)
    return image


def _each_frame(image: Image.Image) -> Iterator[np.ndarray]:
    return (np.asarray(frame.convert("RGBA")) for frame in ImageSequence.Iterator(image))


def _layout_of(image: ImageFile.ImageFile) -> str | None:
    """Pillow's raw mode for a still PNG or a TIFF, which says how the file lays out a pixel."""
    if image.format == "TIFF" or (image.format == "PNG" and not getattr(image, "is_animated", False)):
        arguments = image.tile[0].args
        return arguments[0] if isinstance(arguments, tuple) else arguments
    return None


def _bytes_as(image: ImageFile.ImageFile, layout: str) -> np.ndarray:
    """The upright pixels, decoded by another raw mode than the file's own."""
    image.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout) for tile in image.tile
    ]
    return np.asarray(ImageOps.exif_transpose(image))
