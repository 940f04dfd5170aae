"""The classifier that a run starts from: one to train, or a pretrained one to explain as it is."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from fedcore.data.framing import IMAGENET_MEAN, IMAGENET_STD, Framing
from fedcore.errors import InputError
from fedcore.models.classifier import Card, Classifier
from fedcore.models.networks import Network
from fedcore.models.outputs import match_outputs
from fedcore.models.weights import model_folder
from fedcore.spec.classifiers import BUILT_IN
from fedcore.spec.experiment import ModelSpec, Spec


def starting_classifier(spec: Spec, classes: list[str]) -> Classifier:
    source = BUILT_IN[spec.model.name].weights
    folder = model_folder(source) if source and spec.model.pretrained else None
    card = _card(spec.model, classes, folder, as_it_is=spec.train is None)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(spec.seed)
        network = Network(card)
    if folder:
        _load_backbone(network, folder / "model.safetensors")
    return Classifier(card=card, weights=network.weights())


def _card(model: ModelSpec, classes: list[str], folder: Path | None, as_it_is: bool) -> Card:
    config = json.loads((folder / "config.json").read_text()) if folder else {}
    recipe = config.get("pretrained_cfg", {})
    common = {
        "architecture": model.name,
        "classes": classes,
        "mean": recipe.get("mean", IMAGENET_MEAN),
        "std": recipe.get("std", IMAGENET_STD),
    }
    if not as_it_is:  # the whole image, as a centre crop would hide the corners, where stamps and rulers lie
        outputs, framing = list(range(len(classes))), Framing(size=model.image_size)
        return Card(head="dense", width=len(classes), outputs=outputs, framing=framing, **common)
    width = config.get("num_classes", 1000)
    outputs = match_outputs(classes, width, model.outputs or {})
    framing = Framing(
        size=model.image_size, crop=recipe.get("crop_pct", 0.875), interpolation=recipe.get("interpolation", "bicubic")
    )
    return Card(head="original", width=width, outputs=outputs, framing=framing, **common)


def _load_backbone(network: Network, path: Path) -> None:
    """Weights to spare are fine: the original head, or Inception's auxiliary one."""
    wrong = f"{path} does not hold the weights of {network.card.architecture}"
    try:
        absent = network.backbone.load_state_dict(load_file(path), strict=False).missing_keys
    except (SafetensorError, RuntimeError) as error:
        raise InputError(f"{wrong} ({str(error)[:200]}). Replace the file.") from None
    if absent:
        raise InputError(f"{wrong}: it has no {absent[0]}. Replace the file.")
