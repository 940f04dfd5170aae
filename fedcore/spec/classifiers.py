"""The classifiers' names: what the schema must know of each, without torch."""

from dataclasses import dataclass
from typing import Literal

LIBRARIES = ("timm", "torchvision", "plugin")


@dataclass(frozen=True)
class Architecture:
    backbone: str  # LIBRARY:NAME, or a plain CNN of our own
    weights: str | None = None  # the pretrained model's name
    neck: Literal["attention", "transformer"] | None = None  # between the last feature map and the head
    image_size: int = 224
    smallest_size: int = 33  # below it, the last feature map is one cell, and Grad-CAM has nothing to show
    concept_layer: str | None = None  # where the network's shapes do not suggest the usual one


_RESNET18, _EFFICIENTNET = "timm/resnet18.a1_in1k", "timm/efficientnet_b3.ra2_in1k"
BUILT_IN = {
    "small_cnn": Architecture("small_cnn", image_size=32, smallest_size=28),
    "custom_cnn": Architecture("custom_cnn"),
    "resnet18": Architecture("timm:resnet18", _RESNET18),
    "resnet50": Architecture("timm:resnet50", "timm/resnet50.a1_in1k"),
    "densenet121": Architecture("timm:densenet121", "timm/densenet121.tv_in1k", smallest_size=61),
    "efficientnet_b3": Architecture("timm:efficientnet_b3", _EFFICIENTNET),
    "efficientnet_b3_rca": Architecture("timm:efficientnet_b3", _EFFICIENTNET, neck="attention"),
    "mobilenetv3_large": Architecture("timm:mobilenetv3_large_100", "timm/mobilenetv3_large_100.ra_in1k"),
    "shufflenet_v2": Architecture("torchvision:shufflenet_v2_x1_0", "torchvision/shufflenet_v2_x1_0"),
    "hvr18": Architecture("timm:resnet18", _RESNET18, neck="transformer"),
    "inception_v3": Architecture(
        "timm:inception_v3", "timm/inception_v3.tv_in1k", image_size=299, smallest_size=107, concept_layer="Mixed_7a"
    ),
}


def architecture_of(name: str) -> Architecture:
    """For a built-in name, or LIBRARY:NAME."""
    library, _, model = name.partition(":")
    weights = None if library == "plugin" else f"{library}/{model}"
    return BUILT_IN.get(name) or Architecture(name, weights, smallest_size=8)
