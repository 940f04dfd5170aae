"""The preprocessing that a pretrained model expects, and what an Experiment makes of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedcore.core.errors import InputError
from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, ResizeCrop
from fedcore.data.resampling import Resample
from fedcore.spec.model import USUAL_SIZE, ModelSpec

INTERPOLATIONS = ("bilinear", "bicubic")


class ImageRecipe(NamedTuple):
    """The preprocessing with which a model was pretrained."""

    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    size: int = USUAL_SIZE  # the side of its input
    crop: float | None = None  # the share of the resized side that its centre crop keeps, if it has one
    interpolation: str = "bilinear"
    is_squashed: bool = False  # whether both sides are resized alike before the crop, and not just the shorter one
    floors_crop: bool = False  # whether the crop's offset is rounded down, as in transformers
    is_size_fixed: bool = False  # whether its weights depend on the size, as position embeddings do
    unsupported: str | None = None  # what it does to an image that ResizeCrop cannot


def image_settings(model: ModelSpec, recipe: ImageRecipe, is_unchanged: bool) -> dict[str, Any]:
    """A ModelConfig's preprocessing. A model to be trained sees whole images, as a crop would hide corner stamps."""
    given = model.preprocessing
    size = model.image_size or (recipe.size if is_unchanged or recipe.is_size_fixed else USUAL_SIZE)
    own = recipe if is_unchanged else ImageRecipe()
    _check_reproducible(model, own, size)
    resize = [int(size / own.crop + 1e-9)] * (2 if own.is_squashed else 1) if own.crop else []
    framing = ResizeCrop(
        size=size,
        resize=tuple(given.resize or resize),
        interpolation=given.interpolation or own.interpolation,
        is_grey=given.channels == 1,
        floors_crop=own.floors_crop and not given.resize,
    )
    mean = np.broadcast_to(given.mean or recipe.mean, given.channels)
    std = np.broadcast_to(given.std or recipe.std, given.channels)
    if given.transform_input:
        mean, std = with_transform_input(mean, std)
    return {"preparation": framing, "mean": mean.tolist(), "std": std.tolist()}


def resampling_settings(model: ModelSpec, recipe: ImageRecipe, resampling: Resample) -> dict[str, Any]:
    """The same for any other inputs than a classifier's square images. Channels that are no colours are all alike."""
    given, channels = model.preprocessing, resampling.channels or model.preprocessing.channels
    settings: dict[str, Any] = {"preparation": resampling}
    for name, numbers, usual in (("mean", given.mean, recipe.mean), ("std", given.std, recipe.std)):
        if numbers and len(numbers) not in (1, channels):
            raise InputError(f"spec.model.preprocessing.{name} must be one number for {resampling.reads}.")
        settings[name] = np.broadcast_to(
            numbers or (np.mean(usual) if resampling.channels else usual), channels
        ).tolist()
    return settings


def with_transform_input(mean: Any, std: Any) -> tuple[np.ndarray, np.ndarray]:
    """One normalisation that equals this one followed by torchvision's `transform_input`.

    That undoes ImageNet's normalisation, whichever was applied, and then maps 0 to 1 onto -1 to 1.
    """
    ratio = np.divide(std, IMAGENET_STD)
    return mean + (0.5 - np.array(IMAGENET_MEAN)) * ratio, 0.5 * ratio


def _check_reproducible(model: ModelSpec, recipe: ImageRecipe, size: int) -> None:
    given = model.preprocessing
    if recipe.unsupported and not given.resize:
        raise InputError(
            f"{model.name} {recipe.unsupported}, which fedcore cannot do, so its outputs would differ. To accept "
            f'that, choose a resize in spec.model.preprocessing, such as "resize: [{size}, {size}]".'
        )
    if recipe.interpolation not in INTERPOLATIONS and not given.interpolation:
        raise InputError(
            f"{model.name} resizes with {recipe.interpolation} interpolation, which fedcore cannot do, so its outputs "
            'would differ. To accept that, write "interpolation: bicubic" in spec.model.preprocessing.'
        )
    if min(given.resize or [size]) < size:
        raise InputError(f"spec.model.preprocessing.resize must be at least {size}, the size that {model.name} takes.")
