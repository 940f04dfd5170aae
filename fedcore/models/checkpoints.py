"""Loads a checkpoint that was trained elsewhere into its architecture.

Loading is strict. With a missing or unexpected tensor, the audit would be of another model than the user's.
"""

import json

import numpy as np
import torch
from torch import nn

from fedcore.core.errors import InputError, listing, suggestion
from fedcore.data.preprocessing import ResizeCrop
from fedcore.models.backbones import PLAIN, last_linear
from fedcore.models.classifier import Classifier, ModelConfig, OwnHead, Weights
from fedcore.models.networks import Network
from fedcore.models.outputs import are_numbered, match_outputs, match_own_outputs
from fedcore.models.tensor_names import COUNTER, Misfit, are_unnamed, named_in_order, renamed
from fedcore.spec.dataset import ProblemName
from fedcore.spec.model import HeadLayer, ModelSpec, Preprocessing, architecture_of

STATE_OF = {  # of a head's layers, in the order of a state dict
    "linear": ("weight", "bias"),
    "batchnorm": ("weight", "bias", "running_mean", "running_var", COUNTER),
}


def load_checkpoint(weights: Weights, config: ModelConfig, spec: ModelSpec) -> Network:
    if config.segments:
        network = Network(config)
        _load(network.backbone, renamed(weights, list(network.backbone.state_dict()), spec), spec, "")
        return network
    architecture = architecture_of(config.architecture)
    is_ours = architecture.backbone in PLAIN or architecture.neck is not None  # and so has no head but our own

    def built(**changes: object) -> tuple[Network, nn.Module]:
        network = Network(config.model_copy(update={"head": "dense" if is_ours else "original", **changes}))
        return network, network if is_ours else network.backbone

    _, usual = built()
    names, classifier = list(usual.state_dict()), last_linear(usual, config)
    if are_unnamed(weights):
        orders = [_with_head(names, at, spec.head) for at in _head_places(classifier)] if spec.head else [names]
        weights = named_in_order(weights, orders, spec)
    else:
        weights = renamed(weights, names, spec)
    head = _own_head(weights, classifier, spec.head) if spec.head and not is_ours else None
    if head:
        width = next(shape[0] for kind, shape in reversed(head.layers) if kind == "linear")
    else:
        width = len(np.atleast_1d(weights.get(f"{classifier}.weight", config.classes)))
    network, module = built(width=width, own_head=head)
    if config.architecture.startswith("hf:") and head is None:
        from fedcore.models.hugging_face import in_todays_names

        weights, misfit = in_todays_names(weights, module)
        misfit.refuse(spec, classifier)
    _load(module, weights, spec, classifier)
    if config.task in ("multilabel", "ordinal") and not spec.outputs and not are_numbered(config.classes):
        example = json.dumps({name: output for output, name in enumerate(config.classes)}, ensure_ascii=False)
        raise InputError(
            f"{spec.weights} does not say which output is which class, and a wrong guess would go unnoticed. "
            f"Give their order in spec.model, as in outputs: {example}"
        )
    outputs = match_own_outputs(config.classes, network.card.logits, spec.outputs or {})
    network.card = network.card.model_copy(update={"outputs": outputs})
    return network


def relabelled(model: Classifier, spec: ModelSpec, classes: list[str], task: ProblemName) -> Classifier:
    """Maps `classes` to the outputs of an earlier run's model, which records its own config."""
    card = model.card
    if card.task != task and not (card.has_one_class and task in ("multiclass", "ordinal")):
        raise InputError(f"{spec.weights} is a model for the task {card.task}, and this run's is {task}. Give another.")
    if card.segments and card.classes != classes:
        raise InputError(f"{spec.weights} outlines {listing(card.classes)}, and the data has {listing(classes)}.")
    is_square = isinstance(card.preparation, ResizeCrop)
    if not is_square and spec.name != card.architecture:
        raise InputError(f'{spec.weights} is {card.architecture}. Write "name: {card.architecture}" in spec.model.')
    if is_square and (spec.name != card.architecture or spec.image_size not in (None, card.framing.size)):
        raise InputError(
            f"{spec.weights} is {card.architecture} at {card.framing.size} px. "
            f'Write "name: {card.architecture}" and "imageSize: {card.framing.size}" in spec.model.'
        )
    if spec.head or spec.weights_key or spec.input_shape or spec.preprocessing != Preprocessing():
        raise InputError(
            f"{spec.weights} records its own head and preprocessing. Remove them, and any weightsKey, from spec.model."
        )
    known = dict(zip(card.classes, card.outputs, strict=True)) | (spec.outputs or {})
    if unknown := [name for name in classes if name not in known]:
        raise InputError(
            f'{spec.weights} has no class "{unknown[0]}". {suggestion(unknown[0], card.classes)} '
            "Give its index in spec.model.outputs, or leave it out of spec.classes."
        )
    outputs = match_outputs(classes, card.logits, {name: known[name] for name in [*classes, *(spec.outputs or {})]})
    changes = {"classes": classes, "outputs": outputs, "task": task}
    return Classifier(card=card.model_copy(update=changes), weights=model.weights)


def _head_places(classifier: str) -> list[str]:
    """What a custom head may have replaced: the last linear layer, or the block that holds it."""
    return [at for at in (classifier, classifier.rpartition(".")[0]) if at]


def _with_head(names: list[str], at: str, kinds: list[HeadLayer]) -> list[str]:
    """The names of a state dict, in order, once the module `at` has become a sequence of such layers."""
    replaced = [index for index, name in enumerate(names) if name.startswith(f"{at}.")]
    head = [f"{at}.{index}.{part}" for index, kind in enumerate(kinds) for part in STATE_OF.get(kind, ())]
    return [*names[: replaced[0]], *head, *names[replaced[-1] + 1 :]]


def _own_head(weights: Weights, classifier: str, kinds: list[HeadLayer]) -> OwnHead:
    """Finds the checkpoint's custom head."""
    ranks = {index: 1 + (kind == "linear") for index, kind in enumerate(kinds) if kind in ("linear", "batchnorm")}
    for at in _head_places(classifier):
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
    expected = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    Misfit.between({name: array.shape for name, array in given.items()}, expected).refuse(spec, classifier)
    if non_finite := [name for name, array in given.items() if not np.isfinite(array).all()]:
        raise InputError(
            f"{spec.weights} has NaN or infinity in {non_finite[0]}. Give a checkpoint from before it diverged."
        )
    module.load_state_dict({name: torch.tensor(array) for name, array in given.items()}, strict=False)
