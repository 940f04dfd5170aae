"""Turns a Hugging Face image processor into an ImageRecipe. transformers reads the file, as it knows the defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedcore.core.errors import InputError
from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from fedcore.models.image_recipe import ImageRecipe

KNOWN = ("ViT", "Bit", "ConvNext", "DeiT", "Beit", "CLIP")  # they resize, crop, rescale and normalise, and no more
CONVNEXT_SQUEEZES_FROM = 384  # pixels


def processor_recipe(folder: Path) -> ImageRecipe:
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        kind = type(processor).__name__.partition("ImageProcessor")[0]
        interpolation = Image.Resampling(processor.resample).name.lower()
        mean, std = normalisation_of(processor.to_dict())
        recipe = _geometry(processor, kind)
    except Exception as error:  # a damaged or foreign file fails in many ways
        raise InputError(f"The image processor in {folder} does not load: {error!s:.300}") from error
    return recipe._replace(mean=mean, std=std, interpolation=interpolation, floors_crop=recipe.crop is not None)


def normalisation_of(settings: Mapping[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std for pixels from 0 to 1 that equal a processor's rescaling and normalising of bytes."""
    scale = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    mean, std = settings.get("image_mean", IMAGENET_MEAN), settings.get("image_std", IMAGENET_STD)
    if not settings.get("do_normalize", True):
        mean, std = 0, 1
    return tuple((np.broadcast_to(mean, 3) / scale).tolist()), tuple((np.broadcast_to(std, 3) / scale).tolist())


def _geometry(processor: Any, kind: str) -> ImageRecipe:
    if kind not in KNOWN:
        return ImageRecipe(unsupported=f"prepares images as {kind}'s processor does")
    size, crop = processor.size, processor.crop_size if processor.do_center_crop else None
    side = crop.height if crop else size.shortest_edge or size.height
    if not processor.do_resize:
        return ImageRecipe(size=side, unsupported="takes images at their own size")
    if size.longest_edge or size.height != size.width or (crop and crop.height != crop.width) or processor.do_pad:
        return ImageRecipe(size=side, unsupported="pads images, or makes them oblong")
    resized, is_squashed = size.shortest_edge or size.height, not size.shortest_edge
    if kind == "ConvNext":
        is_squashed = resized >= CONVNEXT_SQUEEZES_FROM
        resized = resized if is_squashed else int(resized / processor.crop_pct)
    elif not (is_squashed or crop):
        return ImageRecipe(size=side, unsupported="keeps each image's aspect ratio")
    if resized < side:
        return ImageRecipe(size=side, unsupported="pads images")
    if is_squashed and resized == side:
        return ImageRecipe(size=side)
    return ImageRecipe(size=side, crop=side / resized, is_squashed=is_squashed)
