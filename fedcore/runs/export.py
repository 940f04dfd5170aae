"""Exports a model as ONNX or a torch.export program, with a JSON file that describes its preprocessing."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.files import replacing, write_whole
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.raster import HEADROOM
from fedcore.data.resampling import Content, Resample
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.models.networks import Network, network_of

FORMAT = 1
ABOUT = "fedcore.json"  # in an ONNX model's metadata, or among a program's extra files
OUTPUTS = {
    "multilabel": "float32 (images, classes) logits. The sigmoid of each is that label's probability.",
    "regression": "float32 (images, 1): the value, in its own units",
    "segmentation": "float32 (images, 1 + classes, *inputShape) logits. The first is the background's.",
}


class Standalone(nn.Module):
    """The network with its normalisation and its temperature built in, so that it works without fedcore.

    It maps (images, channels, *shape), from 0 to 1, to the classes' logits or to the value in its own units.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        card = self.network.card
        outputs = self.network(pixels if card.reads_texts else self.network.normalised(pixels))
        outputs = self.network.of_classes(outputs)
        return card.value_scale.in_units(outputs) if card.value_scale else outputs / card.rule.temperature


def standalone(model: Classifier) -> Standalone:
    return Standalone(network_of(model).to("cpu", memory_format=torch.contiguous_format)).eval()  # type: ignore[call-overload]


def as_batch(card: ModelConfig, contents: list[Content | str]) -> Tensor:
    """Inputs as `Standalone` takes them."""
    prepared = torch.from_numpy(np.array([card.preparation(one) for one in contents]))  # type: ignore[arg-type]
    return prepared.long() if card.reads_texts else (prepared.float() / 255).movedim(-1, 1).contiguous()


def export(model: Classifier, path: Path) -> Path:
    """Writes the model to `path`, and returns the path of the JSON file beside it. The model embeds that JSON too."""
    if path.suffix not in (".onnx", ".pt2"):
        raise InputError(f"--out cannot be {path}. End it in .onnx, or in .pt2 for torch.export.")
    if path.suffix == ".onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("ONNX needs two more packages. Install them with: pip install onnx onnxscript")
    _, *shape, channels = model.card.blank(0).shape
    module = standalone(model)
    example, shapes = (torch.zeros(2, channels, *shape),), [{0: torch.export.Dim.DYNAMIC}]
    text = json.dumps(_about(model.card), indent=1, ensure_ascii=False)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with replacing(path) as draft, warnings.catch_warnings(action="ignore"):
        try:
            if path.suffix == ".onnx":
                names = {"input_names": ["pixels"], "output_names": ["value" if model.card.value_scale else "logits"]}
                converted = torch.onnx.export(module, example, dynamic_shapes=shapes, verbose=False, **names)  # type: ignore[arg-type]
                assert converted
                converted.model.metadata_props[ABOUT] = text
                draft.write_bytes(converted.model_proto.SerializeToString())
            else:
                with draft.open("wb") as sink:
                    torch.export.save(
                        torch.export.export(module, example, dynamic_shapes=shapes), sink, extra_files={ABOUT: text}
                    )
        except OSError:
            raise
        except Exception as error:  # a plugin may do anything
            raise FedcoreError(
                f"torch cannot export {model.card.architecture}: {error!s:.300}\nIts weights are in model.safetensors."
            ) from error
    about = path.with_name(f"{path.name}.json")
    write_whole(about, text)
    return about


def _about(config: ModelConfig) -> dict[str, object]:
    imaging = config.imaging
    return {
        "format": FORMAT,
        "task": config.task,
        "classes": config.classes,
        **({"intensityScale": [imaging.scale.low, imaging.scale.high]} if imaging.scale else {}),
        "grayscale": imaging.is_grey,
        **(_of_resize_crop(imaging) if isinstance(imaging, ResizeCrop) else _of_resampling(imaging)),
        "output": OUTPUTS.get(config.task, "float32 (images, classes) logits"),
        **_decision(config),
    }


def _of_resize_crop(crop: ResizeCrop) -> dict[str, object]:
    return {
        "resize": crop.resize or [crop.size, crop.size],
        "interpolation": crop.interpolation,
        "centerCrop": crop.size,
        "input": "float32 (images, 3, centerCrop, centerCrop), RGB from 0 to 1. The model normalises it.",
    }


def _of_resampling(resampling: Resample) -> dict[str, object]:
    grid = (
        {"spacing": resampling.spacing, "orientation": "RAS"}
        if resampling.spacing
        else {"resize": resampling.resize or resampling.shape}
    )
    about = f"float32 (images, {resampling.channels or 3}, *inputShape), from 0 to 1. The model normalises it."
    if resampling.channels and not resampling.scale:
        about += " Stretch each channel between its 0.5th percentile and the 99.5th of the values above that."
        about += f" Clip it at 0 and at {HEADROOM}."
    return grid | {"inputShape": resampling.shape, "input": about}


def _decision(config: ModelConfig) -> dict[str, object]:
    """The thresholds that the model's user must apply. The temperature is not among them: it is in the logits."""
    rule, about = config.rule, dict[str, object]()
    if rule.threshold is not None and config.positive is not None:
        how = "Predict the positive class where its softmax probability is at least the threshold, not by argmax."
        about["operatingPoint"] = {"positive": config.classes[config.positive], "threshold": rule.threshold, "how": how}
    if config.task == "multilabel":
        thresholds = dict(zip(config.classes, rule.thresholds or [0.5] * len(config.classes), strict=True))
        how = "Predict each label whose probability is at least its threshold."
        about["operatingPoint"] = {"thresholds": thresholds, "how": how}
    if config.value_scale and (half := rule.half_width()) is not None:
        how = "The interval reaches halfWidth to either side of the value."
        about["predictionSets"] = {"coverage": rule.coverage, "halfWidth": half * config.value_scale.spread, "how": how}
    elif config.has_one_class and rule.set_threshold is not None:
        how = "A set holds the classes whose softmax probability is at least the threshold."
        about["predictionSets"] = {"coverage": rule.coverage, "threshold": rule.set_threshold, "how": how}
    return about
