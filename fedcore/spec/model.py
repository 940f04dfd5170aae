"""The Experiment's `model` section and the built-in architectures. It imports no torch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedcore.core.errors import suggestion
from fedcore.core.own_code import reference_in
from fedcore.core.values import IfSet
from fedcore.spec.sections import ConflictError, Matching, Section

HeadLayer = Literal["linear", "batchnorm", "dropout", "relu", "gelu", "silu", "hardswish", "tanh"]
_ONE_OR_A_LIST = BeforeValidator(
    lambda given: given if given is None or isinstance(given, list) else [given], json_schema_input_type=Any
)
LIBRARIES = ("timm", "torchvision", "plugin")
USUAL_SIZE = 224
Revision = Annotated[
    str, Matching(r"\w[\w.-]{0,99}", "Give a commit, a tag or a branch, or torchvision's name for the weights.")
]
# The families of timm and torchvision that are built on attention.
VISION_TRANSFORMERS = re.compile(
    r"(timm|torchvision):(\w+_vit(_|\d|\b)|aimv2|beit|caformer|cait|coat_|coatnet|convit|crossvit|davit|deit"
    r"|efficientformer|efficientvit|eva|fastvit|flexivit|gcvit|hiera|levit|maxvit|maxxvit|mobilevit|mvit|naflexvit"
    r"|nest_|nextvit|pit_|pvt|sam2_hiera|samvit|shvit|swiftformer|swin|tnt_|twins|visformer|vit|volo|xcit)"
)


@dataclass(frozen=True)
class Architecture:
    """How a named model is built, and which image sizes it takes."""

    backbone: str  # LIBRARY:NAME, or a plain CNN of our own
    weights: str | None = None  # the pretrained model's name
    neck: Literal["attention", "transformer"] | None = None  # between the last feature map and the head
    image_size: int | None = USUAL_SIZE  # None leaves it to the pretrained model
    smallest_size: int = 33  # below it, the last feature map is one cell, and Grad-CAM has nothing to show
    concept_layer: str | None = None  # where the network's shapes do not suggest the usual one

    @property
    def may_transform_input(self) -> bool:
        """Whether torchvision's network of this name rescales its input, depending on how it was built."""
        return self.backbone.partition(":")[2].partition(".")[0] in ("inception_v3", "googlenet")


_RESNET18, _EFFICIENTNET = "timm/resnet18.a1_in1k", "timm/efficientnet_b3.ra2_in1k"
BUILT_IN = {
    "small_cnn": Architecture("small_cnn", image_size=32, smallest_size=28),
    "custom_cnn": Architecture("custom_cnn"),
    "resnet18": Architecture("timm:resnet18", _RESNET18),
    "resnet50": Architecture("timm:resnet50", "timm/resnet50.a1_in1k"),
    "densenet121": Architecture("timm:densenet121", "timm/densenet121.tv_in1k", smallest_size=61),
    "efficientnet_b3": Architecture("timm:efficientnet_b3", _EFFICIENTNET, image_size=None),
    "efficientnet_b3_rca": Architecture("timm:efficientnet_b3", _EFFICIENTNET, neck="attention"),
    "mobilenetv3_large": Architecture("timm:mobilenetv3_large_100", "timm/mobilenetv3_large_100.ra_in1k"),
    "shufflenet_v2": Architecture("torchvision:shufflenet_v2_x1_0", "torchvision/shufflenet_v2_x1_0"),
    "hvr18": Architecture("timm:resnet18", _RESNET18, neck="transformer"),
    "inception_v3": Architecture(
        "timm:inception_v3", "timm/inception_v3.tv_in1k", image_size=299, smallest_size=107, concept_layer="Mixed_7a"
    ),
}


def architecture_of(name: str) -> Architecture:
    """The architecture of a built-in name, or of LIBRARY:NAME."""
    library, _, model = name.partition(":")
    weights = None if is_own(name) else f"{library}/{model}"
    return BUILT_IN.get(name) or Architecture(name, weights, image_size=None, smallest_size=8)


def is_own(name: str) -> bool:
    """Whether a model is the user's code, in a package or in a file. Such a model has a head of its own."""
    return name.startswith("plugin:") or bool(reference_in(name))


def is_model_name(name: str) -> bool:
    """Whether a name is safe to pass to sites and run folders. With a "/" or a second ":", timm would fetch it."""
    word = r"\w[\w.-]{0,199}"
    pattern = rf"({'|'.join(LIBRARIES)}):{word}|hf:{word}(/{word})?"
    return name in BUILT_IN or bool(re.fullmatch(pattern, name, re.ASCII) or reference_in(name))


def _checked_scale(given: Any) -> Any:
    if given in (None, "perImage"):
        return given
    with suppress(TypeError, ValueError):
        low, high = map(float, given)
        if isinstance(given, list) and -1e30 < low < high < 1e30:
            return [low, high]
    raise ValueError("must be two rising numbers, as in [-160, 240], or perImage.")


_A_SCALE = BeforeValidator(_checked_scale, json_schema_input_type=Any)


class Preprocessing(Section):
    resize: Annotated[list[Annotated[int, Field(le=8192)]] | None, _ONE_OR_A_LIST] = Field(
        None, min_length=1, max_length=2
    )
    """As torchvision's `Resize`: the shorter side, or `[height, width]`. A centre crop to `imageSize` follows.
    A segmenter slides a window of that size over all of it."""
    spacing: Annotated[list[Annotated[float, Field(gt=0)]] | None, IfSet] = Field(None, min_length=3, max_length=3)
    """For volumes: the `[x, y, z]` in millimetres to which they are resampled. By default the sites' usual one."""
    interpolation: Literal["bilinear", "bicubic"] | None = None
    """`bilinear` or `bicubic`."""
    channels: int = Field(3, ge=1, le=3)
    """3, or 1 for a model with `weights` that takes grey images."""
    mean: Annotated[list[float] | None, _ONE_OR_A_LIST] = None
    """Subtracted from values between 0 and 1: one number, or one for each channel. By default ImageNet's."""
    std: Annotated[list[Annotated[float, Field(gt=0)]] | None, _ONE_OR_A_LIST] = None
    """The standard deviation by which they are then divided: one number, or one for each channel."""
    transform_input: Annotated[bool | None, IfSet] = None
    """Required with `weights` of Inception v3 or GoogLeNet: whether torchvision built it with `transform_input`."""
    intensity_scale: Annotated[list[float] | Literal["perImage"] | None, _A_SCALE] = None
    """For deep images: the values of black and white, as in `[-160, 240]`, or `perImage`. By default sites agree."""

    @model_validator(mode="after")
    def _has_a_number_for_each_channel(self) -> Self:
        if self.channels == 2:
            raise ConflictError("channels", "must be 1 or 3.")
        if self.transform_input and self.channels == 1:
            raise ConflictError("transformInput", "cannot be true with one channel.")
        for name, numbers in (("mean", self.mean), ("std", self.std)):
            if numbers is None and self.channels == 1:
                raise ConflictError(name, "is required with one channel. For none, write mean: 0 and std: 1.")
            if numbers is not None and len(numbers) not in (1, self.channels):
                raise ConflictError(name, f"has {len(numbers)} numbers. Give one, or one for each channel.")
        return self


class ModelSpec(Section):
    name: str = "resnet18"
    """A [built-in model](models.md), `timm:NAME`, `torchvision:NAME`, `hf:OWNER/NAME`, `plugin:NAME` or
    `FILE.py:NAME`. For segmentation, one from a library is the encoder of a U-Net."""
    pretrained: bool = True
    """Start from pretrained weights. The default is false for a model that has none, and with `weights`."""
    revision: Annotated[Revision | None, IfSet] = None
    """Which version to download: a commit or tag on the Hugging Face hub, or a name such as `IMAGENET1K_V1`."""
    image_size: int | None = Field(None, le=4096)
    """The side of the model's input in pixels. The default is 224, or [the model's own](models.md#image-size)."""
    input_shape: Annotated[list[Annotated[int, Field(ge=8, le=4096)]] | None, IfSet] = Field(
        None, min_length=2, max_length=3
    )
    """In place of `imageSize`: `[height, width]`, or a volume's `[x, y, z]` in voxels. For volumes, the default
    [follows from the data](volumes-and-masks.md#what-the-model-sees)."""
    max_tokens: int = Field(128, ge=4, le=2**16)
    """For an `hf:` text model: the number of tokens to which each text is truncated."""
    weights: str | None = Field(None, min_length=1)
    """A model trained elsewhere: a safetensors file or a state dict, relative to the Experiment's file."""
    weights_key: Annotated[str | None, IfSet] = Field(None, min_length=1)
    """With `weights`: which of a checkpoint's several sets to use, by its key or its prefix, such as `model_ema`."""
    head: list[HeadLayer] | None = Field(None, min_length=1)
    """With `weights`: the layers that replaced the classifier, such as `[linear, relu, dropout, linear]`."""
    outputs: dict[str, Annotated[int, Field(ge=0, le=1_000_000)]] | None = None
    """For a model with its own head: a class's output index, as in `{church: 497}`."""
    preprocessing: Preprocessing = Preprocessing()

    @property
    def is_plugin(self) -> bool:
        return is_own(self.name)

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if not is_model_name(name):
            advice = suggestion(name, BUILT_IN)
            if not advice.startswith("Did"):
                advice += " Or write timm:NAME, torchvision:NAME, hf:NAME, plugin:NAME or FILE.py:NAME."
            raise ValueError(f'cannot be "{name}". {advice}')
        return name

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        name = str(given.get("name", cls.model_fields["name"].default))
        architecture = architecture_of(name)
        is_pretrained = architecture.weights is not None and not given.get("weights")
        size = architecture.image_size or (None if is_pretrained or name.startswith("hf:") else USUAL_SIZE)
        field = "image_size" if "image_size" in given else "imageSize"
        return {"pretrained": is_pretrained, **given, field: size if given.get(field) is None else given[field]}

    @model_validator(mode="after")
    def _fits_the_network(self) -> Self:
        architecture = architecture_of(self.name)
        if self.pretrained and architecture.weights is None:
            raise ConflictError("pretrained", f"cannot be true: {self.name} has no pretrained weights.")
        if self.image_size is not None and self.image_size < architecture.smallest_size:
            raise ConflictError("imageSize", f"must be at least {architecture.smallest_size} for {self.name}.")
        if (
            self.image_size
            and not self.input_shape
            and min(self.preprocessing.resize or [self.image_size]) < self.image_size
        ):
            raise ConflictError("preprocessing.resize", f"must be at least imageSize, {self.image_size}.")
        self.refuse_unless(self.weights is not None, "weights: FILE", "head", "weights_key")
        if self.revision and not (self.pretrained or self.name.startswith("hf:")):
            raise ConflictError("revision", "applies only to a model that is downloaded. Remove it.")
        if self.preprocessing.transform_input is not None and not (self.weights and architecture.may_transform_input):
            raise ConflictError(
                "preprocessing.transformInput", "is for weights of Inception v3 or GoogLeNet. Remove it."
            )
        self.refuse_unless(self.name.startswith("hf:"), "name: hf:NAME", "max_tokens")
        if self.preprocessing.channels == 1 and not (self.weights or self.is_plugin):
            raise ConflictError("preprocessing.channels", "can be 1 only for a model with weights, or a plugin.")
        return self


def is_transformer(name: str) -> bool:
    """Whether a model's pretrained weights need the small learning rate at which transformers are fine-tuned."""
    return name.startswith("hf:") or bool(VISION_TRANSFORMERS.match(name))
