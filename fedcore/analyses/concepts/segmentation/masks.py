"""Image operations with a segment's mask: isolate the segment, fill it in, or outline it in a thumbnail."""

import numpy as np
from PIL import Image, ImageFilter

from fedcore.data.preprocessing import IMAGENET_MEAN
from fedcore.data.readers.images import jpeg

MEAN_COLOUR = np.rint(255 * np.array(IMAGENET_MEAN)).astype(np.uint8)
MIN_AREA = 256 / 224**2  # as a share of the image, as published
THUMBNAIL, OUTLINE = 112, (20, 20, 20)


def large_enough(masks: np.ndarray) -> np.ndarray:
    return masks[masks.mean(axis=(1, 2)) >= MIN_AREA]


def isolated(image: np.ndarray, mask: np.ndarray, style: str) -> np.ndarray:
    if style == "black":
        return image * mask[..., None]
    return boxed(filled(image, ~mask), mask)


def boxed(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    left, top, right, bottom = _box(mask)
    return image[top:bottom, left:right]


def filled(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.where(mask[..., None], MEAN_COLOUR, image)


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
