"""The classifier that a run starts from: one to train, a pretrained one as it is, or one that was trained elsewhere."""

from typing import Any

import numpy as np
import torch

from fedcore.data.framing import IMAGENET_MEAN, IMAGENET_STD, Framing
from fedcore.errors import FedcoreError, InputError
from fedcore.models.adopting import adopted, relabelled
from fedcore.models.classifier import Card, Classifier, Upload
from fedcore.models.imagenet import Pretrained, pretrained
from fedcore.models.networks import Network
from fedcore.models.outputs import match_outputs
from fedcore.spec.experiment import Spec
from fedcore.spec.model import ModelSpec


def starting_classifier(spec: Spec, classes: list[str], upload: Upload | None = None) -> Classifier:
    model = spec.model
    source = pretrained(model.name) if model.pretrained and upload is None else None
    card = _card(model, classes, source, as_it_is=spec.train is None)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(spec.seed)
        if upload and upload.card:
            return relabelled(Classifier(card=upload.card, weights=upload.weights), model, classes)
        network = adopted(upload.weights, card, model) if upload else Network(card)
    if source:
        source.load_into(network)
    _try_out(network.eval())
    return Classifier(card=network.card, weights=network.weights())


def _card(model: ModelSpec, classes: list[str], source: Pretrained | None, as_it_is: bool) -> Card:
    """A model to be trained sees the whole image, as a centre crop would hide the corners, where stamps lie."""
    given, original = model.preprocessing, source if as_it_is else None
    framing = Framing(
        size=model.image_size,
        resize=tuple(given.resize or ([int(model.image_size / original.crop + 1e-9)] if original else [])),
        interpolation=given.interpolation or (original.interpolation if original else "bilinear"),
        is_grey=given.channels == 1,
    )
    mean, std = (source.mean, source.std) if source else (IMAGENET_MEAN, IMAGENET_STD)
    common: dict[str, Any] = {
        "architecture": model.name,
        "classes": classes,
        "framing": framing,
        "mean": np.broadcast_to(given.mean or mean, given.channels).tolist(),
        "std": np.broadcast_to(given.std or std, given.channels).tolist(),
    }
    if original:
        outputs = match_outputs(classes, original.width, model.outputs or {})
        return Card(head="original", width=original.width, outputs=outputs, **common)
    outputs = list(range(len(classes)))
    return Card(head="original" if model.is_plugin else "dense", width=len(classes), outputs=outputs, **common)


def _try_out(network: Network) -> None:
    """At the hub, so that a model that cannot take these images is not found out at every site."""
    card, size = network.card, network.card.framing.size
    try:
        shape = network.logits(np.zeros((2, size, size, 3), np.uint8)).shape
    except (FedcoreError, MemoryError):
        raise
    except Exception as error:  # each library objects in its own way
        raise InputError(
            f"{card.architecture} does not turn images of {size} px into {card.width} logits ({error!s:.300}). "
            "Check spec.model.imageSize and spec.model.preprocessing.channels."
        ) from error
    if shape != (2, card.logits):
        raise InputError(
            f"{card.architecture} gives logits of shape {shape} for 2 images. It must give a row for each."
        )
