"""What is done to an image with a mask: show the segment alone, fill it in, or point it out."""

import io

import numpy as np
from PIL import Image

from fedcore.data.framing import IMAGENET_MEAN

MEAN_COLOUR = np.rint(255 * np.array(IMAGENET_MEAN)).astype(np.uint8)
SMALLEST = 256 / 224**2  # of the image, as published
THUMBNAIL = 112


def large_enough(masks: np.ndarray) -> np.ndarray:
    return masks[masks.mean(axis=(1, 2)) >= SMALLEST]


def isolated(image: np.ndarray, mask: np.ndarray, style: str) -> np.ndarray:
    if style == "black":
        return image * mask[..., None]
    left, top, right, bottom = _box(mask)
    return filled(image, ~mask)[top:bottom, left:right]


def filled(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.where(mask[..., None], MEAN_COLOUR, image)


def thumbnail(image: np.ndarray, mask: np.ndarray) -> bytes:
    """A square JPEG of the segment, with its surroundings faded so that one can tell what it is part of."""
    faded = Image.fromarray(np.where(mask[..., None], image, image // 4 + 176))
    left, top, right, bottom = _box(mask)
    side = round(min(1.4 * max(right - left, bottom - top), max(mask.shape)))

    def start(low: int, high: int, length: int) -> int:
        return (length - side) // 2 if side > length else min(max(0, (low + high - side) // 2), length - side)

    square = Image.new("RGB", (side, side), "white")
    square.paste(faded, (-start(left, right, faded.width), -start(top, bottom, faded.height)))
    stream = io.BytesIO()
    square.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.LANCZOS).save(stream, "JPEG", quality=85)
    return stream.getvalue()


def _box(mask: np.ndarray) -> tuple[int, int, int, int]:
    columns, rows = np.flatnonzero(mask.any(axis=0)), np.flatnonzero(mask.any(axis=1))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
