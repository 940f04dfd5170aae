"""Global statistics of an image or a text, such as brightness or length, which tend to differ between sources."""

import math

import numpy as np

OF_IMAGES = ("brightness", "redness", "blueness", "saturation", "contrast", "sharpness", "border")
OF_TEXTS = ("length", "capitals", "digits", "punctuation")
FRAME = 0.08  # of the side: the width of what counts as the border


def of_image(image: np.ndarray) -> np.ndarray:
    """The statistics `OF_IMAGES`, from (height, width, 3) bytes."""
    pixels = image.astype(np.float32) / 255
    (red, green, blue), grey = pixels.mean(axis=(0, 1), dtype=float), pixels.mean(axis=2)
    rows, columns = (int(FRAME * side) for side in grey.shape)
    inside = grey[rows : len(grey) - rows, columns : grey.shape[1] - columns]
    return np.array(
        [
            grey.mean(),
            red - green,
            blue - green,
            np.ptp(pixels, axis=2).mean(),
            grey.std(),
            sharpness_of(grey),
            grey.mean() - inside.mean(),
        ]
    )


def sharpness_of(grey: np.ndarray) -> float:
    """The mean size of the Laplacian."""
    laplacian = 4 * grey[1:-1, 1:-1] - grey[2:, 1:-1] - grey[:-2, 1:-1] - grey[1:-1, 2:] - grey[1:-1, :-2]
    return np.abs(laplacian).sum() / max(1, laplacian.size)


def of_text(text: str) -> np.ndarray:
    """The statistics `OF_TEXTS`."""
    kinds = (str.isupper, str.isdigit, lambda character: not (character.isalnum() or character.isspace()))
    return np.array([math.log1p(len(text)), *(sum(map(is_kind, text)) / max(1, len(text)) for is_kind in kinds)])
