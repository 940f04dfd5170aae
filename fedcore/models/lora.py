"""Low-rank adapters (LoRA, Hu et al. 2022) on a backbone's attention layers.

An adapted layer gives Wx + BAx, and only A and B are trained. They are children of the layer, so the backbone's own
tensors keep their names.
"""

import re
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from fedcore.core.errors import InputError
from fedcore.data.preprocessing import Tokenize
from fedcore.models.classifier import Adapters, Classifier

if TYPE_CHECKING:
    from fedcore.models.networks import Network

IN_ATTENTION = re.compile(r"(attn|attention)\.")  # in a layer's name, in timm and in transformers


def attach(network: nn.Module, adapters: Adapters) -> None:
    for name in adapters.layers:
        outputs, inputs = _matrix(layer := network.get_submodule(name)).shape
        layer.add_module("lora_a", nn.Linear(inputs, adapters.rank, bias=False))
        layer.add_module("lora_b", nn.Linear(adapters.rank, outputs, bias=False))
        layer.register_forward_hook(_adapted)


def with_adapters(network: "Network", rank: int, seed: int) -> Classifier:
    """The network with new adapters. B starts at 0, so its answers are the same."""
    layers, weights, random = _attention_layers(network), network.weights(), np.random.default_rng(seed)
    if not layers:
        raise InputError(
            f"spec.train.lora needs a transformer from timm or hf:, and {network.card.architecture} has no attention "
            "layer that can be adapted. To send less, write freezeBackbone or compression."
        )
    for name in layers:
        outputs, inputs = _matrix(network.get_submodule(name)).shape
        weights[f"{name}.lora_a.weight"] = (random.uniform(-1, 1, (rank, inputs)) / inputs**0.5).astype(np.float32)
        weights[f"{name}.lora_b.weight"] = np.zeros((outputs, rank), np.float32)
    card = network.card.model_copy(update={"adapters": Adapters(rank=rank, layers=layers)})
    return Classifier(card=card, weights=weights)


@torch.no_grad()
def merged(network: "Network") -> Classifier:
    """The same function without adapters, as each is added to its layer's weight. It changes the network."""
    for name in network.card.adapters.layers if network.card.adapters else ():
        layer = network.get_submodule(name)
        _matrix(layer).add_(_matrix(layer.get_submodule("lora_b")) @ _matrix(layer.get_submodule("lora_a")))
        del layer.lora_a, layer.lora_b
    return Classifier(card=network.card.model_copy(update={"adapters": None}), weights=network.weights())


def _adapted(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + layer.get_submodule("lora_b")(layer.get_submodule("lora_a")(given[0]))


def _attention_layers(network: "Network") -> list[str]:
    """Those that a forward pass calls. Some blocks only read a layer's weight, and would pass its adapter by."""
    called, prepare = dict[str, None](), network.card.preparation
    for name, layer in network.backbone.named_modules(prefix="backbone"):
        if IN_ATTENTION.search(name) and (isinstance(layer, nn.Linear) or _is_transposed(layer)):
            layer.register_forward_hook(partial(lambda name, *_: called.setdefault(name), name))
    example = prepare("a") if isinstance(prepare, Tokenize) else prepare(np.zeros((8, 8, 3), np.uint8))
    network.logits(example[None])
    return list(called)


def _matrix(layer: nn.Module) -> Tensor:
    """A view of the weight, as (outputs, inputs)."""
    weight = layer.get_parameter("weight")
    return weight.T if _is_transposed(layer) else weight


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's linear layer
