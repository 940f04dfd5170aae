"""The built-in classifiers: what the schema must know of each, without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BuiltIn:
    weights: str | None  # the pretrained model's name on the hub
    image_size: int
    smallest_size: int
    concept_layer: str  # early enough that something non-linear follows it


BUILT_IN = {
    "small_cnn": BuiltIn(None, image_size=32, smallest_size=28, concept_layer="block2"),
    "resnet18": BuiltIn("timm/resnet18.a1_in1k", image_size=224, smallest_size=33, concept_layer="layer3"),
    "resnet50": BuiltIn("timm/resnet50.a1_in1k", image_size=224, smallest_size=33, concept_layer="layer3"),
    "inception_v3": BuiltIn("timm/inception_v3.tv_in1k", image_size=299, smallest_size=107, concept_layer="Mixed_7a"),
}
# Below its smallest size, a network's last feature map is one cell, and BatchNorm cannot train on a single image.
