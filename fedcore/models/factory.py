"""Builds a run's initial classifier: one to train, a pretrained one used as it is, or one trained elsewhere."""

import json
from typing import Any

import numpy as np
import torch
from torch import nn

from fedcore.core.errors import FedcoreError, InputError
from fedcore.models.checkpoints import load_checkpoint, relabelled
from fedcore.models.classifier import Classifier, ModelConfig, Upload
from fedcore.models.image_recipe import ImageRecipe, image_settings
from fedcore.models.imagenet import pretrained
from fedcore.models.lora import merged, with_adapters
from fedcore.models.networks import Network, network_of
from fedcore.models.outputs import match_outputs
from fedcore.problems.value_scale import ValueScale
from fedcore.spec.dataset import ProblemName
from fedcore.spec.experiment import Spec
from fedcore.spec.model import Preprocessing
from fedcore.spec.train import TrainSpec

SYNTHETIC_IMAGES = 64
GRAINS = (2, 4, 8, 16)  # cells along a side


def starting_classifier(
    spec: Spec, classes: list[str], upload: Upload | None = None, value_scale: ValueScale | None = None
) -> Classifier:
    """The model for `spec.task`, or else a multiclass one. An earlier run's keeps the scale of values that it has."""
    model = _as_given(spec, classes, upload, value_scale)
    return _with_the_recipes_adapters(model, spec.train, spec.seed) if spec.train else model


def _with_the_recipes_adapters(model: Classifier, train: TrainSpec, seed: int) -> Classifier:
    """An earlier run's adapters are trained further if they have the recipe's rank. Otherwise they are merged."""
    rank, adapters = train.lora and train.lora.rank, model.card.adapters
    if adapters and (adapters.rank == rank or train.freeze_backbone):
        return model
    if adapters:
        model = merged(network_of(model))
    return with_adapters(network_of(model), rank, seed) if rank else model


def _as_given(spec: Spec, classes: list[str], upload: Upload | None, value_scale: ValueScale | None) -> Classifier:
    model = spec.model
    if upload and upload.card:
        return relabelled(Classifier(card=upload.card, weights=upload.weights), model, classes, _task_of(spec))
    is_pretrained = model.pretrained and upload is None
    build = _from_the_hub if model.name.startswith("hf:") else _from_a_library
    with torch.random.fork_rng(devices=[]):
        network = build(spec, classes, upload, is_pretrained, is_unchanged=is_pretrained and spec.train is None)
    if not network.card.reads_texts:
        _check_forward_pass(network.eval())
    if value_scale and (upload or spec.train is None):
        value_scale = value_scale.model_copy(update={"is_in_the_weights": True})
    start = Classifier(card=network.card.model_copy(update={"value_scale": value_scale}), weights=network.weights())
    are_frozen = spec.privacy.noise_multiplier or (spec.train and spec.train.freeze_batch_norm)
    needs_statistics = are_frozen and not (is_pretrained or upload or network.card.reads_texts)
    return with_batchnorm_init(start, spec.seed) if needs_statistics and not network.card.is_plugin else start


@torch.no_grad()
def with_batchnorm_init(model: Classifier, seed: int) -> Classifier:
    """Initialises an untrained network's BatchNorm statistics from synthetic images, and so from no site's data.

    It is for a run that freezes them, as differential privacy does. At a mean of 0 and a variance of 1, the signal
    would fade from layer to layer.
    """
    network = network_of(model)
    if not (layers := [part for part in network.modules() if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d)]):
        return model
    for layer in layers:
        layer.train().momentum = None  # a plain mean over the batches
    images = _synthetic_images(model.card.framing.size, torch.Generator().manual_seed(seed))
    for batch in images.split(max(8, network.batch_size)):
        network(network.normalised(batch.to(network.device)))
    return model.with_weights(network.weights())


def _from_a_library(
    spec: Spec, classes: list[str], upload: Upload | None, is_pretrained: bool, is_unchanged: bool
) -> Network:
    model, source = spec.model, pretrained(spec.model) if is_pretrained else None
    if source and is_unchanged and not source.width:
        raise InputError(
            f'{model.name} is a backbone with no classifier, so it predicts nothing as it is. Add "train: {{}}" to the '
            'spec, or "train: {freezeBackbone: true}" to train only a head.'
        )
    preprocessing = image_settings(model, source.recipe if source else ImageRecipe(), is_unchanged)
    width = source.width if source and is_unchanged else None
    network = _built(spec, _model_config(spec, classes, preprocessing, width, {}), upload)
    if source:
        source.load_into(network)
    return network


def _from_the_hub(
    spec: Spec, classes: list[str], upload: Upload | None, is_pretrained: bool, is_unchanged: bool
) -> Network:
    from fedcore.models.hugging_face import HubModel

    model, source = spec.model, HubModel.of(spec.model)
    if not source.reads_texts:
        preprocessing = image_settings(model, source.image_recipe(), is_unchanged=spec.train is None)
        size = preprocessing["preparation"].size
        settings = source.settings if is_pretrained else source.settings_at(size)
    elif model.preprocessing == Preprocessing():
        preprocessing, settings = {"preparation": source.tokenising(model.max_tokens)}, source.settings
    else:
        raise InputError(f"spec.model.preprocessing is for images, and {model.name} reads texts. Remove it.")
    preprocessing["config"] = json.dumps(settings)
    known = {label.casefold(): output for label, output in source.labels.items()}
    named = {name: known[name.casefold()] for name in classes if name.casefold() in known}
    width = source.width if is_unchanged else None
    network = _built(spec, _model_config(spec, classes, preprocessing, width, named), upload)
    if is_pretrained:
        source.load_into(network.backbone, with_its_head=is_unchanged)
    return network


def _built(spec: Spec, config: ModelConfig, upload: Upload | None) -> Network:
    torch.default_generator.manual_seed(spec.seed)
    return load_checkpoint(upload.weights, config, spec.model) if upload else Network(config)


def _model_config(
    spec: Spec, classes: list[str], preprocessing: dict[str, Any], width: int | None, named: dict[str, int]
) -> ModelConfig:
    """The model's config. With a `width` it keeps its pretrained head, whose known classes are in `named`."""
    model = spec.model
    common = {"architecture": model.name, "classes": classes, "task": _task_of(spec), **preprocessing}
    if width:
        outputs = match_outputs(classes, width, named | (model.outputs or {}))
        return ModelConfig(head="original", width=width, outputs=outputs, **common)
    outputs = list(range(len(classes)))
    return ModelConfig(head="original" if model.is_plugin else "dense", width=len(classes), outputs=outputs, **common)


def _task_of(spec: Spec) -> ProblemName:
    return spec.task or "multiclass"


def _check_forward_pass(network: Network) -> None:
    """Runs one forward pass at the hub, so that a model that cannot take these images fails before any site tries."""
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


def _synthetic_images(size: int, random: torch.Generator) -> torch.Tensor:
    """Synthetic images that, like photographs, have detail at every scale and correlated colour channels."""

    def of_grain(cells: int) -> torch.Tensor:
        grey, tint = (torch.randn(SYNTHETIC_IMAGES, channels, cells, cells, generator=random) for channels in (1, 3))
        return nn.functional.interpolate(grey + tint / 3, size, mode="bilinear")

    return torch.stack([of_grain(cells) for cells in GRAINS]).sum(dim=0).sigmoid()
