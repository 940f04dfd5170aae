"""The preprocessing that a pretrained model expects."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD


class ImageRecipe(NamedTuple):
    """The preprocessing with which a model was pretrained."""

    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    crop: float | None = None  # the share of the shorter side that its centre crop keeps, if it has one
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
