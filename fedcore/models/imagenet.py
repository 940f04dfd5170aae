"""A model's ImageNet weights and their preprocessing. If they are not available, the run stops."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from fedcore.core.errors import InputError, suggestion
from fedcore.core.files import cache_folder, replacing
from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from fedcore.models.backbones import check_in_timm
from fedcore.models.checkpoint_files import read_tensors
from fedcore.models.download import model_folder, note, own_copy
from fedcore.models.image_recipe import ImageRecipe
from fedcore.models.networks import Network
from fedcore.spec.model import architecture_of

OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])")  # torchvision's files have "norm.1" for "norm1"
FROM_SCRATCH = 'To train it from scratch, write "pretrained: false" in spec.model.'


@dataclass(frozen=True)
class Pretrained:
    path: Path
    width: int
    recipe: ImageRecipe

    def load_into(self, network: Network) -> None:
        """Loads the backbone. Unused weights are allowed, such as the original head or Inception's auxiliary one."""
        wrong = f"{self.path} does not hold the weights of {network.card.architecture} at this image size"
        state = {OLD_DENSENET.sub(r"\1\2", name): tensor for name, tensor in read_tensors(self.path).items()}
        try:
            absent = network.backbone.load_state_dict(state, strict=False).missing_keys
        except RuntimeError as error:
            raise InputError(f"{wrong} ({error!s:.200}). Check spec.model.imageSize, or replace the file.") from None
        if absent:
            raise InputError(f"{wrong}: it has no {absent[0]}. Replace the file.")


def pretrained(name: str) -> Pretrained:
    library, _, model = str(architecture_of(name).weights).partition("/")
    return _of_timm(model) if library == "timm" else _of_torchvision(model)


def _of_timm(model: str) -> Pretrained:
    import timm

    check_in_timm(model)
    if "." not in model and not own_copy(f"timm/{model}"):
        if not (usual := timm.get_pretrained_cfg(model)) or not usual.tag or not usual.hf_hub_id:
            raise InputError(f"timm has no pretrained weights for {model}. {FROM_SCRATCH}")
        model = f"{model}.{usual.tag}"
    folder = model_folder(f"timm/{model}", or_else=FROM_SCRATCH)
    config = json.loads((folder / "config.json").read_text())
    recipe = config.get("pretrained_cfg", {})
    return Pretrained(
        path=folder / "model.safetensors",
        width=config.get("num_classes", 1000),
        recipe=ImageRecipe(
            mean=recipe.get("mean", IMAGENET_MEAN),
            std=recipe.get("std", IMAGENET_STD),
            crop=recipe.get("crop_pct", 0.875),
            interpolation=recipe.get("interpolation", "bicubic"),
        ),
    )


def _of_torchvision(model: str) -> Pretrained:
    from torchvision import models

    if model not in (known := models.list_models(models)):
        raise InputError(f'torchvision has no model "{model}". {suggestion(model, known)}')
    published = models.get_model_weights(model).DEFAULT
    recipe = published.transforms()
    crop = recipe.crop_size[0] / recipe.resize_size[0]
    return Pretrained(
        path=_torchvisions_file(f"torchvision/{model}", published.url),
        width=len(published.meta["categories"]),
        recipe=ImageRecipe(recipe.mean, recipe.std, crop, recipe.interpolation.value),
    )


def _torchvisions_file(model: str, url: str) -> Path:
    """The cached or downloaded checkpoint. It is verified by the digest prefix at the end of its name."""
    name = url.rpartition("/")[2]
    if own_copy(model):
        return model_folder(model, [name]) / name
    if not (path := cache_folder() / "torchvision" / name).exists():
        try:
            with replacing(path) as draft:
                torch.hub.download_url_to_file(url, str(draft), path.stem.rpartition("-")[2], progress=False)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"The model {model} is not available: {url} could not be downloaded ({error}). To use a copy of your "
                f"own, put {name} into FOLDER/{model}/ and set FEDCORE_MODELS=FOLDER. {FROM_SCRATCH}"
            ) from None
    return note(model, path)
