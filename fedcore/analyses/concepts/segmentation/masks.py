"""Image operations with a segment's mask: isolate the segment, fill it in, or outline it in a thumbnail."""

import numpy as np
from PIL import Image, ImageFilter

from fedcore.data.preprocessing import IMAGENET_MEAN
from fedcore.data.readers.images import jpeg

MEAN_COLOUR = np.rint(255 * np.array(IMAGENET_MEAN)).astype(np.uint8)
MIN_AREA = 256 / 224**2  # as a share of the image, as published
MAX_AREA = 0.8  # a larger segment is the image, and no part of it
HALO = 2  # pixels around a mask, which still hold the segment's blurred edge
THUMBNAIL, OUTLINE = 112, (20, 20, 20)


def of_usable_size(masks: np.ndarray) -> np.ndarray:
    areas = masks.mean(axis=(1, 2))
    return masks[(areas >= MIN_AREA) & (areas <= MAX_AREA)]


def isolated(image: np.ndarray, mask: np.ndarray, style: str) -> np.ndarray:
    if style == "black":
        return image * mask[..., None]
    return boxed(np.where(mask[..., None], image, MEAN_COLOUR), mask)


def boxed(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    left, top, right, bottom = _box(mask)
    return image[top:bottom, left:right]


def filled(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Inpaints the segment from its surroundings. A flat colour would leave its outline, and could act as a stamp."""
    from scipy.ndimage import maximum_filter

    is_known = ~maximum_filter(mask, 2 * HALO + 1)
    if not is_known.any():
        return np.broadcast_to(MEAN_COLOUR, image.shape)
    return np.rint(_pushed_and_pulled(image.astype(np.float32), is_known)).astype(np.uint8)


def _pushed_and_pulled(values: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Fills the unknown pixels from the same image at half the size, which is filled first (Gortler et al. 1996)."""
    from scipy.ndimage import uniform_filter

    if is_known.all():
        return values
    height, width = is_known.shape
    weighted = np.pad(
        np.dstack([values, np.ones_like(values[..., 0])]) * is_known[..., None],
        ((0, height % 2), (0, width % 2), (0, 0)),
    )
    sums = weighted[::2, ::2] + weighted[1::2, ::2] + weighted[::2, 1::2] + weighted[1::2, 1::2]
    coarse = _pushed_and_pulled(sums[..., :-1] / sums[..., -1:].clip(min=1), sums[..., -1] > 0)
    smooth = uniform_filter(coarse.repeat(2, axis=0).repeat(2, axis=1)[:height, :width], (3, 3, 1))
    return np.where(is_known[..., None], values, smooth)


def thumbnail(image: np.ndarray, mask: np.ndarray) -> bytes:
    """A square JPEG of the segment, outlined, with its surroundings faded so that one can tell what it is part of."""
    left, top, right, bottom = _box(mask)
    side = round(min(1.4 * max(right - left, bottom - top), max(mask.shape)))

    def start(low: int, high: int, length: int) -> int:
        return (length - side) // 2 if side > length else min(max(0, (low + high - side) // 2), length - side)

    def close_up(pixels: np.ndarray) -> Image.Image:
        x, y = start(left, right, mask.shape[1]), start(top, bottom, mask.shape[0])
        square = Image.fromarray(pixels).crop((x, y, x + side, y + side))
        return square.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BICUBIC)

    photo, inside = close_up(image), close_up(mask.astype(np.uint8) * 255)
    shown = photo.point(lambda value: value // 3 + 160)
    shown.paste(OUTLINE, mask=inside.filter(ImageFilter.MaxFilter(3)))
    shown.paste(photo, mask=inside)
    return jpeg(shown)


def _box(mask: np.ndarray) -> tuple[int, int, int, int]:
    columns, rows = np.flatnonzero(mask.any(axis=0)), np.flatnonzero(mask.any(axis=1))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
