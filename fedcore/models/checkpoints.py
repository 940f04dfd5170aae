"""Loads a checkpoint that was trained elsewhere into its architecture.

Loading is strict. With a missing or unexpected tensor, the audit would be of another model than the user's.
"""

import os
from collections.abc import Collection

import numpy as np
import torch
from torch import nn

from fedcore.core.errors import InputError, listing, suggestion
from fedcore.models.backbones import PLAIN, last_linear
from fedcore.models.classifier import Classifier, ModelConfig, OwnHead, Weights
from fedcore.models.networks import Network
from fedcore.models.outputs import match_outputs, match_own_outputs
from fedcore.spec.model import HeadLayer, ModelSpec, Preprocessing, architecture_of

COUNTER = "num_batches_tracked"  # it changes no logit, and other frameworks' averaging spoils it


def load_checkpoint(weights: Weights, config: ModelConfig, spec: ModelSpec) -> Network:
    architecture = architecture_of(config.architecture)
    is_ours = architecture.backbone in PLAIN or architecture.neck is not None  # and so has no head but our own

    def built(**changes: object) -> tuple[Network, nn.Module]:
        network = Network(config.model_copy(update={"head": "dense" if is_ours else "original", **changes}))
        return network, network if is_ours else network.backbone

    _, usual = built()
    weights, classifier = _unwrapped(weights, usual.state_dict()), last_linear(usual, config)
    head = _own_head(weights, classifier, spec.head) if spec.head and not is_ours else None
    if head:
        width = next(shape[0] for kind, shape in reversed(head.layers) if kind == "linear")
    else:
        width = len(np.atleast_1d(weights.get(f"{classifier}.weight", config.classes)))
    network, module = built(width=width, own_head=head)
    _load(module, weights, spec, classifier)
    outputs = match_own_outputs(config.classes, network.card.logits, spec.outputs or {})
    network.card = network.card.model_copy(update={"outputs": outputs})
    return network


def relabelled(model: Classifier, spec: ModelSpec, classes: list[str]) -> Classifier:
    """Maps `classes` to the outputs of an earlier run's model, which records its own config."""
    card = model.card
    if card.reads_texts and spec.name != card.architecture:
        raise InputError(f'{spec.weights} is {card.architecture}. Write "name: {card.architecture}" in spec.model.')
    if not card.reads_texts and (spec.name, spec.image_size) != (card.architecture, card.framing.size):
        raise InputError(
            f"{spec.weights} is {card.architecture} at {card.framing.size} px. "
            f'Write "name: {card.architecture}" and "imageSize: {card.framing.size}" in spec.model.'
        )
    if spec.head or spec.preprocessing != Preprocessing():
        raise InputError(f"{spec.weights} records its own head and preprocessing. Remove them from spec.model.")
    known = dict(zip(card.classes, card.outputs, strict=True)) | (spec.outputs or {})
    if unknown := [name for name in classes if name not in known]:
        raise InputError(
            f'{spec.weights} has no class "{unknown[0]}". {suggestion(unknown[0], card.classes)} '
            "Give its index in spec.model.outputs, or leave it out of spec.classes."
        )
    outputs = match_outputs(classes, card.logits, {name: known[name] for name in [*classes, *(spec.outputs or {})]})
    return Classifier(card=card.model_copy(update={"classes": classes, "outputs": outputs}), weights=model.weights)


def _unwrapped(weights: Weights, expected: Collection[str]) -> Weights:
    """Strips the prefix that DataParallel, torch.compile or a wrapping module gave every name."""
    shared = os.path.commonprefix(list(weights))  # noqa: RUF071
    prefixes = ["", *(shared[: end + 1] for end, char in enumerate(shared) if char == ".")]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + name in weights for name in expected))
    return {name.removeprefix(prefix): array for name, array in weights.items()}


def _own_head(weights: Weights, classifier: str, kinds: list[HeadLayer]) -> OwnHead:
    """Finds the checkpoint's custom head, which replaced the last linear layer or the block that holds it."""
    ranks = {index: 1 + (kind == "linear") for index, kind in enumerate(kinds) if kind in ("linear", "batchnorm")}
    for at in filter(None, (classifier, classifier.rpartition(".")[0])):
        found = {index: weights.get(f"{at}.{index}.weight", np.empty(())).shape for index in range(len(kinds))}
        if "linear" in kinds and {index: len(shape) for index, shape in found.items() if shape} == ranks:
            return OwnHead(at=at, layers=list(zip(kinds, found.values(), strict=True)))
    stored = [name for name in weights if name.startswith(classifier.partition(".")[0]) and name.endswith(".weight")]
    raise InputError(
        f"spec.model.head does not fit the file, whose head has {listing(stored) or 'no weights'}. "
        "List every layer of its nn.Sequential in order, with the activations and dropouts."
    )


def _load(module: nn.Module, weights: Weights, spec: ModelSpec, classifier: str) -> None:
    given = {name: array for name, array in weights.items() if not name.endswith(COUNTER)}
    expected = {name: tensor for name, tensor in module.state_dict().items() if not name.endswith(COUNTER)}
    missing = [name for name in expected if name not in given]
    unexpected = [name for name in given if name not in expected]
    mismatched = [name for name in expected if name in given and given[name].shape != expected[name].shape]
    faults = [f"it lacks {listing(missing, 3)}"] * bool(missing)
    faults += [f"it also has {listing(unexpected, 3)}"] * bool(unexpected)
    faults += [f"its {name} is {given[name].shape}, not {tuple(expected[name].shape)}" for name in mismatched[:1]]
    if faults:
        advice = "Check spec.model.name (timm:NAME and torchvision:NAME differ), imageSize and preprocessing.channels."
        if all(name.startswith(classifier.partition(".")[0]) for name in missing + unexpected + mismatched):
            advice = "List its head's layers in spec.model.head, such as [linear, relu, dropout, linear]."
        raise InputError(f"{spec.weights} does not fit {spec.name}: {'; '.join(faults)}. {advice}")
    if non_finite := [name for name, array in given.items() if not np.isfinite(array).all()]:
        raise InputError(
            f"{spec.weights} has NaN or infinity in {non_finite[0]}. Give a checkpoint from before it diverged."
        )
    module.load_state_dict({name: torch.tensor(array) for name, array in given.items()}, strict=False)
