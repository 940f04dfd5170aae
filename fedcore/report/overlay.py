"""Draws masks over their image: the model's in colour, and the true one as a white line."""

import numpy as np
from PIL import Image, ImageColor

from fedcore.data.raster import Raster, as_picture, plane_of
from fedcore.data.resampling import Content, nearest

COLOURS = ("#00c2ff", "#ffb000", "#3ddc84", "#ff5fa2", "#b388ff", "#fff200")  # of the structures, in turn
OPACITY = 0.4


def overlay(content: Content, predicted: np.ndarray, true: np.ndarray | None, side: int) -> Image.Image:
    """A picture of the content with its masks, whose longer side has `side` pixels.

    A volume's masks must be oriented as `Raster.upright` is. The picture is then the axial slice with the most masked
    voxels, in its physical proportions.
    """
    spacing, true = (1.0, 1.0), np.zeros_like(predicted) if true is None else true
    if isinstance(content, Raster) and predicted.ndim == 3:
        level = int(((predicted > 0) | (true > 0)).sum(axis=(0, 1)).argmax())
        plane, predicted, true = (plane_of(one, level) for one in (content.upright().values, predicted, true))
        content, spacing = Raster(plane), content.geometry.spacing[1::-1]  # type: ignore[assignment]
    pixels = as_picture(content.levels(None)) if isinstance(content, Raster) else content
    extent = np.multiply(predicted.shape, spacing)
    height, width = (side * extent / extent.max()).round().clip(min=1).astype(int).tolist()
    shown = np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR), float)
    predicted, true = nearest(predicted, (height, width)), nearest(true, (height, width))
    colours = np.array([ImageColor.getrgb(colour) for colour in COLOURS])[(predicted.astype(int) - 1) % len(COLOURS)]
    shown += OPACITY * (predicted > 0)[..., None] * (colours - shown)
    shown[_edges(true)] = 255
    return Image.fromarray(shown.round().astype(np.uint8))


def _edges(labels: np.ndarray) -> np.ndarray:
    return (np.diff(labels, axis=0, prepend=labels[:1]) != 0) | (np.diff(labels, axis=1, prepend=labels[:, :1]) != 0)
