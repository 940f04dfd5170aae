"""Builds a model's backbone from installed code: timm, torchvision, transformers, the user's or fedcore's own."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from torch import nn

from fedcore.core import own_code
from fedcore.core.entry_points import entry_point
from fedcore.core.errors import InputError, suggestion
from fedcore.data.raster import in_words
from fedcore.data.resampling import Resample
from fedcore.models import blocks
from fedcore.models.classifier import ModelConfig
from fedcore.spec.model import architecture_of

PLUGINS = "fedcore.models"  # the group of entry points
PLAIN = {"small_cnn": blocks.small_cnn, "custom_cnn": blocks.custom_cnn}


def backbone_of(config: ModelConfig) -> tuple[nn.Module, int]:
    """The backbone and its output width: logits with the original head, channels before a neck, or else features."""
    architecture = architecture_of(config.architecture)
    library, _, name = architecture.backbone.partition(":")
    if library in PLAIN:
        return PLAIN[library](len(config.mean))
    if library == "timm":
        backbone = _from_timm(name, config, is_pooled=architecture.neck is None)
    elif library == "hf":
        from fedcore.models.hugging_face import backbone_for

        backbone, width = backbone_for(config)
        if width:
            return backbone, width
    else:
        backbone = _from_torchvision(name, config) if library == "torchvision" else _from_own_code(config)
    if config.own_head:
        backbone.set_submodule(config.own_head.at, blocks.own_head(config.own_head))
    if config.head == "original":
        return backbone, config.width
    if library == "timm":
        return backbone, backbone.head_hidden_size
    classifier = last_linear(backbone, config)
    features = backbone.get_submodule(classifier).in_features
    backbone.set_submodule(classifier, nn.Identity())
    return backbone, features


def last_linear(module: nn.Module, config: ModelConfig) -> str:
    if not (names := [name for name, part in module.named_modules() if isinstance(part, nn.Linear)]):
        raise InputError(
            f"{config.architecture} does not end in a linear layer, so it has no head. Choose another model."
        )
    return names[-1]


def check_in_timm(name: str) -> None:
    import timm

    if not timm.is_model(name):
        raise InputError(f'timm {timm.__version__} has no model "{name}". {suggestion(name, timm.list_models())}')


def check_in_torchvision(name: str) -> None:
    from torchvision import models

    if name not in (known := models.list_models(models)):
        raise InputError(f'torchvision has no model "{name}". {suggestion(name, known)}')


def timm_size_option(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """The option that sets the image size, for a network whose weights depend on it."""
    import timm

    usual = timm.get_pretrained_cfg(name)
    return {"img_size": shape[0] if len(set(shape)) == 1 else shape} if usual and usual.fixed_input_size else {}


def inputs_in_words(config: ModelConfig) -> str:
    shape = config.imaging.shape
    return (
        f"{config.reads} of {in_words(shape)}" if isinstance(config.imaging, Resample) else f"images of {shape[0]} px"
    )


@contextmanager
def _building(config: ModelConfig) -> Iterator[None]:
    try:
        yield
    except (AssertionError, ValueError) as error:
        raise InputError(
            f"{config.architecture} cannot be built for {inputs_in_words(config)} ({error!s:.200}). "
            "Check spec.model.imageSize."
        ) from error


def _from_timm(name: str, config: ModelConfig, is_pooled: bool) -> Any:
    import timm

    check_in_timm(name)
    name = name.partition(".")[0]  # the tag only chooses weights
    options: dict[str, Any] = {"num_classes": config.width if config.head == "original" else 0}
    options |= {} if is_pooled else {"global_pool": ""}
    options |= {"in_chans": len(config.mean)} if len(config.mean) != 3 else {}
    with _building(config):
        return timm.create_model(name, **options, **timm_size_option(name, config.imaging.shape[:2]))


def _from_torchvision(name: str, config: ModelConfig) -> Any:
    from torchvision import models

    check_in_torchvision(name)
    options: dict[str, Any] = {}
    if architecture_of(config.architecture).may_transform_input:  # which is folded into the config's mean and std
        options = {"transform_input": False, "aux_logits": False, "init_weights": True}
    elif name.startswith("vit_"):
        options = {"image_size": config.framing.size}
    elif name.startswith("maxvit_"):
        options = {"input_size": (config.framing.size,) * 2}
    with _building(config):
        model = models.get_model(name, num_classes=config.width, **options)
    if len(config.mean) != 3:
        at, first = next((at, part) for at, part in model.named_modules() if isinstance(part, nn.Conv2d))
        shape = first.out_channels, first.kernel_size, first.stride, first.padding
        model.set_submodule(at, nn.Conv2d(len(config.mean), *shape, bias=first.bias is not None))  # type: ignore[arg-type]
    return model


def _from_own_code(config: ModelConfig) -> nn.Module:
    """A file may hold the module itself, or what makes one. That gets the number of outputs, if it needs it."""
    if reference := own_code.reference_in(name := config.architecture):
        name, made = own_code.without_digest(name), own_code.load(reference)
        with own_code.in_own_code(reference.file, "model"):
            model = deepcopy(made) if isinstance(made, nn.Module) else made(*[config.width] * _needs_an_argument(made))
    else:
        entry = entry_point(PLUGINS, name.removeprefix("plugin:"))
        try:
            model = entry.load()(config.width)
        except Exception as error:  # it is anyone's code
            raise InputError(
                f"{name} failed with {error!r:.300}. It must take the number of outputs, and return a torch module."
            ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}. It must return a torch module.")
    return model


def _needs_an_argument(function: Callable[..., object]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters)
