"""Builds a run's initial classifier: one to train, a pretrained one used as it is, or one trained elsewhere."""

import json
from typing import Any

import torch
from torch import nn

from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.own_code import without_digest
from fedcore.data.resampling import Resample
from fedcore.models.backbones import inputs_in_words
from fedcore.models.checkpoints import load_checkpoint, relabelled
from fedcore.models.classifier import Classifier, ModelConfig, Upload
from fedcore.models.image_recipe import ImageRecipe, image_settings, resampling_settings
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
    spec: Spec,
    classes: list[str],
    upload: Upload | None = None,
    value_scale: ValueScale | None = None,
    resampling: Resample | None = None,
) -> Classifier:
    """The model for `spec.task`, or else a multiclass one. An earlier run's keeps its own scale and preprocessing."""
    model = _as_given(spec, classes, upload, value_scale, resampling)
    return _with_the_recipes_adapters(model, spec.train, spec.seed) if spec.train else model


def _with_the_recipes_adapters(model: Classifier, train: TrainSpec, seed: int) -> Classifier:
    """An earlier run's adapters are trained further if they have the recipe's rank. Otherwise they are merged."""
    rank, adapters = train.lora and train.lora.rank, model.card.adapters
    if adapters and (adapters.rank == rank or train.freeze_backbone):
        return model
    if adapters:
        model = merged(network_of(model))
    return with_adapters(network_of(model), rank, seed) if rank else model


def _as_given(
    spec: Spec, classes: list[str], upload: Upload | None, value_scale: ValueScale | None, resampling: Resample | None
) -> Classifier:
    model = spec.model
    if upload and upload.card:
        return relabelled(Classifier(card=upload.card, weights=upload.weights), model, classes, _task_of(spec))
    is_pretrained = model.pretrained and upload is None
    is_unchanged = is_pretrained and spec.train is None
    if resampling and not model.is_plugin:
        _check_can_resample(spec, upload, resampling)
    with torch.random.fork_rng(devices=[]):
        if model.name.startswith("hf:"):
            network = _from_the_hub(spec, classes, upload, is_pretrained, is_unchanged)
        else:
            network = _from_a_library(spec, classes, upload, is_pretrained, is_unchanged, resampling)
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
    images = _synthetic_images(model.card, torch.Generator().manual_seed(seed))
    for batch in images.split(max(8, network.batch_size)):
        network(network.normalised(batch.to(network.device)))
    return model.with_weights(network.weights())


def _check_can_resample(spec: Spec, upload: Upload | None, resampling: Resample) -> None:
    name, what = spec.model.name, "masks" if spec.task == "segmentation" else f"such {resampling.reads}"
    if name.startswith("hf:"):
        raise InputError(f"{name} cannot be built for {what}. Choose a model such as resnet18, or one of your own.")
    if spec.train is None and not upload:
        raise InputError(f'{name} has not been trained for {what}. Add "train: {{}}" to the spec.')
    if upload and (spec.task == "segmentation" or len(resampling.shape) == 3):
        raise InputError(
            f"For {what}, weights from elsewhere need their own network. Write name: FILE.py:NAME in spec.model."
        )


def _from_a_library(
    spec: Spec,
    classes: list[str],
    upload: Upload | None,
    is_pretrained: bool,
    is_unchanged: bool,
    resampling: Resample | None,
) -> Network:
    model, source = spec.model, pretrained(spec.model) if is_pretrained else None
    if source and is_unchanged and not source.width:
        raise InputError(
            f'{model.name} is a backbone with no classifier, so it predicts nothing as it is. Add "train: {{}}" to the '
            'spec, or "train: {freezeBackbone: true}" to train only a head.'
        )
    recipe = source.recipe if source else ImageRecipe()
    preprocessing = (
        resampling_settings(model, recipe, resampling) if resampling else image_settings(model, recipe, is_unchanged)
    )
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
    if spec.task == "segmentation":
        head, outputs = "original" if model.is_plugin else "decoder", list(range(1, len(classes) + 1))
        return ModelConfig(head=head, width=len(classes) + 1, outputs=outputs, **common)
    outputs = list(range(len(classes)))
    return ModelConfig(head="original" if model.is_plugin else "dense", width=len(classes), outputs=outputs, **common)


def _task_of(spec: Spec) -> ProblemName:
    return spec.task or "multiclass"


def _check_forward_pass(network: Network) -> None:
    """Runs one forward pass at the hub, so that a model that cannot take these images fails before any site tries."""
    card, name = network.card, without_digest(network.card.architecture)
    try:
        shape = network.logits(card.blank(2)).shape
    except (FedcoreError, MemoryError):
        raise
    except Exception as error:  # each library objects in its own way
        advice = "spec.model.imageSize and spec.model.preprocessing.channels"
        if card.reads_volumes:
            advice = "spec.model.inputShape" if card.is_plugin else "spec.model.name: ResNets and the plain CNNs can"
        raise InputError(
            f"{name} does not turn {inputs_in_words(card)} into {card.width} logits ({error!s:.300}). Check {advice}."
        ) from error
    expected = (2, card.logits, *(card.imaging.shape if card.segments else ()))
    if card.logits == 2 and card.task != "multilabel" and shape == (2, 1, *expected[2:]):  # one logit, for a sigmoid
        network.card = card.model_copy(update={"width": 1})
    elif shape != expected:
        raise InputError(f"{name} gives logits of shape {shape} for 2 images. It must give a row for each: {expected}.")


def _synthetic_images(card: ModelConfig, random: torch.Generator) -> torch.Tensor:
    """Synthetic images that, like photographs, have detail at every scale and correlated colour channels."""
    _, *shape, colours = card.blank(0).shape

    def of_grain(cells: int) -> torch.Tensor:
        grid = [cells] * len(shape)
        grey, tint = (torch.randn(SYNTHETIC_IMAGES, channels, *grid, generator=random) for channels in (1, colours))
        return nn.functional.interpolate(grey + tint / 3, shape, mode="bilinear" if len(shape) == 2 else "trilinear")

    return torch.stack([of_grain(cells) for cells in GRAINS]).sum(dim=0).sigmoid()
