"""Neuron provenance for one round (TraceFL: Gill, Anwar and Gulzar 2025), in closed form.

TraceFL runs each layer again with each site's weights, and weighs its outputs by the gradient of the predicted logit y.
The layers are linear in their weights, so but for a constant that is s_k = Σ_l β_l ⟨Δ_k,l , ∂y/∂W_l⟩.
"""

import math
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, jvp
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions
from fedcore.models.networks import network_of
from fedcore.provenance.vectors import changing_tensors, flattened

DECAY = 0.9  # β_l is this to the power of the number of later layers
MOST_HELD = 2**27  # numbers in the gradients that meet the updates at once
# In multiply-adds: moving a number through memory, and Python's own work for one layer.
MOVE, CALL = 10, 2e6


class Neurons:
    def __init__(self, model: Classifier, updates: Contributions, example: np.ndarray) -> None:
        """`example` is one prepared input, which shows the order of the layers."""
        self._network, self._layout = network_of(model), updates.layout
        self._updates = torch.from_numpy(np.require(updates.by_site, requirements="W"))
        work, changing = self._work_by_layer(example), changing_tensors(self._network, updates.layout)
        self._work = sum(work.values())
        self._tensors = {name: tensor for name, tensor in changing.items() if _layer_of(name) in work}
        for name in changing.keys() - self._tensors.keys():
            changing[name].requires_grad_(False)
        self.layers = [layer for layer in work if layer in set(map(_layer_of, self._tensors))]
        self._betas = {layer: DECAY**later for later, layer in enumerate(reversed(work))}

    def scores(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """(inputs, sites), for one logit of each input, in whichever way is cheaper."""
        count, sites, size = len(inputs), len(self._updates), self._layout.size
        calls = CALL * len(self._betas)
        by_input = count * (3 * (self._work + calls) + (3 * MOVE + sites) * size)
        by_site = sites * 4 * (count * self._work + calls + MOVE * size)
        if by_site < by_input:
            try:
                return self.by_site(inputs, outputs)
            except NotImplementedError:  # torch cannot differentiate some operation forwards
                pass
        return self.by_layer(inputs, outputs).sum(axis=2)

    def by_layer(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """(inputs, sites, layers). One backward pass for each input serves every site."""
        scores = torch.zeros(len(inputs), len(self._updates), len(self.layers), dtype=torch.float64)
        at_once = min(len(inputs), max(1, MOST_HELD // self._layout.size))
        held = np.zeros((at_once, self._layout.size), np.float32)
        for start in range(0, len(inputs), at_once):
            rows = range(start, min(start + at_once, len(inputs)))
            for row in rows:
                logit = self._network(self._network.inputs(inputs[row : row + 1]))[0, outputs[row]]
                gradients = torch.autograd.grad(logit, list(self._tensors.values()), materialize_grads=True)
                flattened(dict(zip(self._tensors, gradients, strict=True)), self._layout, held[row - start])
            for name, place, _ in self._layout.places():
                if name in self._tensors:
                    layer, products = (
                        _layer_of(name),
                        self._updates[:, place] @ torch.from_numpy(held[: len(rows), place]).T,
                    )
                    scores[start : rows.stop, :, self.layers.index(layer)] += self._betas[layer] * products.T
        return scores.numpy()

    @torch.no_grad()
    def by_site(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """(inputs, sites). One forward derivative along each site's update serves a batch of inputs."""
        network, columns = self._network, []
        weights = {name: tensor.detach().contiguous() for name, tensor in self._tensors.items()}
        for update in self._updates:
            way = {
                name: self._betas[_layer_of(name)] * update[place].view(shape).to(network.device)
                for name, place, shape in self._layout.places()
                if name in weights
            }
            with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no forward derivative
                slopes = [
                    jvp(partial(functional_call, network, args=batch), (weights,), (way,))[1]
                    for batch in network.batches(inputs)
                ]
            columns.append(torch.cat(slopes).cpu().numpy()[np.arange(len(inputs)), outputs])
        return np.stack(columns, axis=1).astype(float)

    def _work_by_layer(self, example: np.ndarray) -> dict[str, int]:
        """The multiply-adds of each layer that counts, in the order in which they run."""
        work: dict[str, int] = {}

        def note(name: str, layer: nn.Module, _inputs: object, output: Tensor) -> None:
            work[name] = output.numel() * math.prod(getattr(layer.weight, "shape", ())[1:])

        with ExitStack() as hooks:
            for name, layer in self._network.named_modules():
                if has_neurons(layer):
                    hooks.enter_context(layer.register_forward_hook(partial(note, name)))
            self._network.logits(example[None])
        return work


def has_neurons(layer: nn.Module) -> bool:
    """GPT-2's linear layers are called Conv1D."""
    return isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear | nn.LayerNorm) or type(layer).__name__ == "Conv1D"


def _layer_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]
