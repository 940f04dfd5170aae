"""A model's ImageNet weights and their preprocessing. If they are not available, the run stops."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedcore.core.errors import InputError, listing, suggestion
from fedcore.core.files import cache_folder, replacing
from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from fedcore.models.backbones import check_in_timm, check_in_torchvision, timm_size_option
from fedcore.models.checkpoint_files import Tensors, tensors_in
from fedcore.models.download import json_in, model_folder, note, own_copy
from fedcore.models.image_recipe import ImageRecipe, with_transform_input
from fedcore.models.networks import Network
from fedcore.models.tensor_names import UNUSED, usual_name
from fedcore.models.weight_formats import read_content
from fedcore.spec.model import USUAL_SIZE, ModelSpec, architecture_of

USUAL_ARGUMENTS = ("num_classes", "in_chans", "img_size", "global_pool")  # which timm records for every model
FROM_SCRATCH = 'To train it from scratch, write "pretrained: false" in spec.model.'


@dataclass(frozen=True)
class Pretrained:
    path: Path
    width: int  # of its head, or 0 if it has none
    recipe: ImageRecipe
    adapt: Callable[[Tensors, tuple[int, ...]], Tensors]  # fits the file's tensors to today's network, at an image size

    def load_into(self, network: Network) -> None:
        """Loads the backbone. Unused weights are allowed, such as the original head or Inception's auxiliary one."""
        wrong = f"{self.path} does not hold the weights of {network.card.architecture} at this image size"
        stored = tensors_in(read_content(self.path), self.path)
        state = {name: tensor for name, tensor in stored.items() if not UNUSED.search(name)}
        try:
            state = _with_channels(self.adapt(state, network.card.imaging.shape[:2]), network.backbone.state_dict())
            absent = network.backbone.load_state_dict(state, strict=False).missing_keys
        except (RuntimeError, KeyError, ValueError, AssertionError) as error:
            raise InputError(f"{wrong} ({error!s:.200}). Check spec.model.imageSize, or replace the file.") from None
        if absent:
            raise InputError(f"{wrong}: it has no {absent[0]}. Replace the file.")


def _with_channels(state: Tensors, own: Tensors) -> Tensors:
    """Spreads the first convolution's three colours over as many channels as the network takes, as timm does."""
    from timm.models import adapt_input_conv

    first = (name for name, tensor in state.items() if name in own and tensor.ndim == 4 and tensor.shape[1] == 3)
    return state | {name: adapt_input_conv(own[name].shape[1], state[name]) for name in first}


def pretrained(spec: ModelSpec) -> Pretrained:
    library, _, model = str(architecture_of(spec.name).weights).partition("/")
    return _of_timm(model, spec.revision) if library == "timm" else _of_torchvision(model, spec.revision)


def _of_timm(model: str, revision: str | None) -> Pretrained:
    import timm

    check_in_timm(model)
    name = model.partition(".")[0]
    usual = timm.get_pretrained_cfg(name)
    if "." not in model and not own_copy(f"timm/{model}"):
        if not usual or not usual.tag or not usual.hf_hub_id:
            raise InputError(f"timm has no pretrained weights for {model}. {FROM_SCRATCH}")
        model = f"{model}.{usual.tag}"
    folder = model_folder(f"timm/{model}", or_else=FROM_SCRATCH, revision=revision)
    config = json_in(folder / "config.json")
    arguments = config.get("model_args") or {}
    if changes := [key for key in arguments if key not in USUAL_ARGUMENTS and not key.startswith("drop_")]:
        raise _another_network_error(name, changes)
    width, stored = config.get("num_classes", 1000), config.get("pretrained_cfg", config)
    if model in timm.list_pretrained() and (listed := timm.get_pretrained_cfg(model)).num_classes == width:
        stored = listed.to_dict()  # timm goes by its own list, which has corrections that the hub's files lack
    pooling = arguments.get("global_pool")
    recipe = _timms_recipe(stored)._replace(is_size_fixed=bool(usual and usual.fixed_input_size))
    return Pretrained(folder / "model.safetensors", width, recipe, partial(_as_timm_loads, name, width, pooling))


def _timms_recipe(stored: dict[str, Any]) -> ImageRecipe:
    _, height, width = stored.get("input_size", (3, USUAL_SIZE, USUAL_SIZE))
    crop, mode = stored.get("crop_pct") or 0.875, stored.get("crop_mode") or "center"
    unsupported = "pads images" if mode == "border" or crop > 1 else None
    return ImageRecipe(
        mean=stored.get("mean", IMAGENET_MEAN),
        std=stored.get("std", IMAGENET_STD),
        size=height,
        crop=crop,
        interpolation=stored.get("interpolation", "bicubic"),
        is_squashed=mode == "squash",
        unsupported=f"takes images of {height} by {width} px" if height != width else unsupported,
    )


def _as_timm_loads(name: str, width: int, pooling: str | None, state: Tensors, size: tuple[int, ...]) -> Tensors:
    """timm renames the tensors of older files, and resamples position embeddings to another image size."""
    import timm

    source = {"state_dict": state, "num_classes": width, "tag": "", "label_offset": 0}  # a tag can make it lenient
    options = timm_size_option(name, size) | {"num_classes": width}
    network = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **options)
    found = [getattr(part, field, None) for part in network.modules() for field in ("global_pool", "pool_type")]
    if pooling and (usual := [kind for kind in found if isinstance(kind, str)]) and pooling not in usual:
        raise _another_network_error(name, ["global_pool"])
    return network.state_dict()


def _another_network_error(name: str, changes: list[str]) -> InputError:
    return InputError(
        f"This is not timm's usual {name}: its config.json changes {listing(changes)}. Offer that network as a plugin."
    )


def _of_torchvision(model: str, revision: str | None) -> Pretrained:
    from torchvision import models

    check_in_torchvision(model)
    versions = models.get_model_weights(model).__members__
    if (published := versions.get(revision or "DEFAULT")) is None:
        raise InputError(
            f'spec.model.revision: {model} has no weights "{revision}". {suggestion(str(revision), versions)}'
        )
    steps = published.transforms()
    mean, std = steps.mean, steps.std
    if architecture_of(f"torchvision:{model}").may_transform_input:
        mean, std = with_transform_input(mean, std)
    recipe = ImageRecipe(
        mean=mean,
        std=std,
        size=steps.crop_size[0],
        crop=steps.crop_size[0] / steps.resize_size[0],
        interpolation=steps.interpolation.value,
        is_size_fixed=model.startswith(("vit_", "maxvit_")),
    )
    path = _torchvisions_file(f"torchvision/{model}", published.url)
    return Pretrained(path, len(published.meta["categories"]), recipe, _in_usual_names)


def _in_usual_names(state: Tensors, _shape: tuple[int, ...]) -> Tensors:
    return {usual_name(name): tensor for name, tensor in state.items()}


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
