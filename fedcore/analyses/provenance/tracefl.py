"""Neuron provenance for one round (TraceFL: Gill, Anwar and Gulzar 2025), in closed form.

TraceFL runs each layer again with each site's weights, and weighs its outputs by the gradient of the predicted logit y.
The layers are linear in their weights, so up to a constant site k's score is s_k = Σ_l β_l ⟨Δ_k,l , ∂y/∂W_l⟩.

torch gives only the sum of a batch's gradients, and a pass for each input is much slower than one for the batch. So the
per-example products ⟨Δ, ∂y/∂W⟩ are computed from each layer's inputs and output gradients in one batched pass.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.func import functional_call, jvp
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.grad import conv2d_weight

from fedcore.analyses.provenance.integrated_gradients import changing_tensors
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions, layer_of
from fedcore.models.networks import Network, network_of
from fedcore.models.predicting import explained_score

MAX_UNFOLDED = 256  # spatial positions of a feature map. With more, torch's own gradient is faster than unfolding.
BLOCK = 2**18  # how many entries of one input's gradient are multiplied at once, so that they stay in the CPU cache
DECAY = 0.9  # β_l is this to the power of the number of later layers
# The cost, in multiply-adds, of moving a number through memory, and of Python's overhead for one layer.
MOVE_COST, CALL_COST = 10, 2e6


class Call(NamedTuple):
    """One call of a layer in a batch's forward pass, with the gradient at its output."""

    layer: nn.Module
    arguments: tuple[Any, ...]
    grad_output: Tensor  # ∂y/∂(the layer's output)
    inputs: int  # the number of inputs to the network. If there are several, they lie along the first axis.

    @property
    def can_wait(self) -> bool:
        """Whether the call is cheap to keep, and simple enough to be `joined` with the layer's other calls."""
        layer_input, *others = self.arguments
        weights = sum(parameter.numel() for parameter in self.layer.parameters())
        is_small = 4 * (layer_input.numel() + self.grad_output.numel()) < self.inputs * weights
        return is_small and not others and len(layer_input) == len(self.grad_output) == self.inputs


def joined(calls: Sequence[Call]) -> Call:
    layer_input = torch.cat([call.arguments[0] for call in calls])
    grad_output = torch.cat([call.grad_output for call in calls])
    return Call(calls[0].layer, (layer_input,), grad_output, len(layer_input))


@torch.no_grad()
def products(call: Call, updates: Mapping[str, Tensor]) -> Tensor:
    """⟨Δ, ∂y/∂W⟩ of one layer, as (inputs, sites). `updates` has a (sites, …) tensor for each trained parameter."""
    layer, (layer_input, *_), grad_output, inputs = call
    if "weight" not in updates:
        return _run_again(call, updates)
    if type(layer) is nn.Linear:  # a subclass may do anything
        grad_output = grad_output.reshape(inputs, -1, layer.out_features).mT
        total = _of_matrix(grad_output, layer_input.reshape(inputs, -1, layer.in_features), updates["weight"])
    elif type(layer) is nn.Conv2d and _is_plain(layer) and len(layer_input) == inputs:
        total = _of_convolution(layer, layer_input, grad_output, updates["weight"])
    else:
        return _run_again(call, updates)
    return total + grad_output.flatten(2).sum(dim=2) @ updates["bias"].T if "bias" in updates else total


class TraceFL:
    """Computes the TraceFL scores of one round's updates."""

    def __init__(self, model: Classifier, updates: Contributions, example: np.ndarray) -> None:
        """`example` is one preprocessed input. A forward pass on it finds the order of the layers."""
        self._network, self._layout = network_of(model), updates.layout
        self._updates = torch.from_numpy(np.require(updates.by_site, requirements="W"))
        changing = changing_tensors(self._network, updates.layout)
        work, has_rows = _survey(self._network, example)
        self._work = sum(work.values())
        self._at_once = math.ceil(self._network.batch_size / 4) if has_rows else 1  # activations and gradients are kept
        self._tensors = {name: tensor for name, tensor in changing.items() if layer_of(name) in work}
        for name in changing.keys() - self._tensors.keys():
            changing[name].requires_grad_(False)
        self._by_layer: dict[str, dict[str, Tensor]] = {}
        for name, span, shape in updates.layout.places():
            if name in self._tensors:
                layer, _, parameter = name.rpartition(".")
                self._by_layer.setdefault(layer, {})[parameter] = self._updates[:, span].view(-1, *shape)
        self.layers = [layer for layer in work if layer in self._by_layer]
        self._betas = {layer: DECAY**later for later, layer in enumerate(reversed(work))}

    def scores(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The scores (inputs, sites) for one logit of each input, by reverse or forward mode, whichever is cheaper."""
        count, sites, size = len(inputs), len(self._updates), self._layout.size
        calls = CALL_COST * len(self._betas)
        passes = math.ceil(count / self._at_once)
        by_input = count * (3 * self._work + (MOVE_COST + sites) * size) + passes * 3 * calls + MOVE_COST * sites * size
        by_site = sites * 4 * (count * self._work + calls + MOVE_COST * size)
        if by_site < by_input:
            try:
                return self.by_site(inputs, outputs)
            except NotImplementedError:  # some operation has no forward-mode derivative
                pass
        return self.by_layer(inputs, outputs).sum(axis=2)

    def by_layer(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The scores (inputs, sites, layers) in reverse mode: one backward pass serves every site."""
        scores = np.zeros((len(inputs), len(self._updates), len(self.layers)))
        for layer, rows, call in self._gathered_calls(inputs, outputs):
            updates = {name: update.to(self._network.device) for name, update in self._by_layer[layer].items()}
            parts = self._betas[layer] * products(call, updates).cpu().numpy()
            np.add.at(scores[:, :, self.layers.index(layer)], rows, parts)
        return scores

    @torch.no_grad()
    def by_site(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The scores (inputs, sites) in forward mode: one JVP along each site's update serves a batch of inputs."""
        network, columns = self._network, []
        weights = {name: tensor.detach().contiguous() for name, tensor in self._tensors.items()}
        for update in self._updates:
            tangent = {
                name: self._betas[layer_of(name)] * update[span].view(shape).to(network.device)
                for name, span, shape in self._layout.places()
                if name in weights
            }
            with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no forward derivative
                derivatives = [
                    jvp(partial(functional_call, network, args=batch), (weights,), (tangent,))[1]
                    for batch in network.batches(inputs)
                ]
            columns.append(explained_score(network.card, torch.cat(derivatives).cpu().numpy(), outputs))
        return np.stack(columns, axis=1).astype(float)

    def _gathered_calls(self, inputs: np.ndarray, outputs: np.ndarray) -> Iterator[tuple[str, np.ndarray, Call]]:
        """Yields the layers' calls. Those with small maps are joined across passes, so their updates are read once."""
        waiting = defaultdict[tuple[str, torch.Size], list[tuple[np.ndarray, Call]]](list)
        for rows in np.array_split(np.arange(len(inputs)), math.ceil(len(inputs) / self._at_once)):
            for layer, call in self._calls(inputs[rows], outputs[rows]):
                if call.can_wait:
                    waiting[layer, call.arguments[0].shape[1:]].append((rows, call))
                else:
                    yield layer, rows, call
        for (layer, _), parts in waiting.items():
            yield layer, np.concatenate([rows for rows, _ in parts]), joined([call for _, call in parts])

    def _calls(self, inputs: np.ndarray, outputs: np.ndarray) -> list[tuple[str, Call]]:
        seen = []

        def record(name: str, layer: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
            if name in self._by_layer and output.requires_grad:
                seen.append((name, layer, (arguments[0].detach(), *arguments[1:]), get_gradient_edge(output)))
            return output.clone() if output._is_view() else output  # an in-place ReLU would cut a view's edge

        with _hooked(self._network, record):
            every = self._network(self._network.inputs(inputs))
        logits = explained_score(self._network.card, every, torch.as_tensor(outputs, device=every.device))
        grad_outputs = torch.autograd.grad(logits.sum(), [edge for *_, edge in seen], allow_unused=True) if seen else ()
        return [
            (name, Call(layer, arguments, grad_output, len(inputs)))
            for (name, layer, arguments, _), grad_output in zip(seen, grad_outputs, strict=True)
            if grad_output is not None
        ]


def has_neurons(layer: nn.Module) -> bool:
    """Whether TraceFL counts the layer. GPT-2's linear layers are called Conv1D."""
    return isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear | nn.LayerNorm) or type(layer).__name__ == "Conv1D"


def _of_matrix(grad_output: Tensor, patches: Tensor, updates: Tensor) -> Tensor:
    """`products` for a matrix, from (inputs, outputs, positions), (inputs, positions, features) and (sites, …)."""
    total, rows = grad_output.new_zeros(len(updates), len(grad_output)), max(1, BLOCK // patches.shape[2])
    for some, update in zip(grad_output.split(rows, dim=1), updates.flatten(2).split(rows, dim=1), strict=True):
        total += (update.transpose(0, 1) @ (some @ patches).permute(1, 2, 0)).sum(dim=0)  # beats one long product
    return total.T


def _of_convolution(layer: nn.Conv2d, layer_input: Tensor, grad_output: Tensor, updates: Tensor) -> Tensor:
    geometry: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    if layer.groups == 1 and grad_output[0, 0].numel() <= MAX_UNFOLDED:
        return _of_matrix(grad_output.flatten(2), _patches(layer, layer_input), updates)
    gradients = [
        conv2d_weight(one, layer.weight.shape, its_grad, groups=layer.groups, **geometry).flatten()
        for one, its_grad in zip(layer_input.split(1), grad_output.split(1), strict=True)
    ]
    return torch.stack(gradients) @ updates.flatten(1).T


def _patches(layer: nn.Conv2d, layer_input: Tensor) -> Tensor:
    """Unfolds to (inputs, positions, features) in one copy. torch's unfold takes two, and is slow on small maps."""
    windows = nn.functional.pad(layer_input, [int(side) for side in layer.padding[::-1] for _ in range(2)])
    for axis, size, stride, gap in zip((2, 3), layer.weight.shape[2:], layer.stride, layer.dilation, strict=True):
        windows = windows.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    return windows.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def _is_plain(layer: nn.Conv2d) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _run_again(call: Call, updates: Mapping[str, Tensor]) -> Tensor:
    """`products` for any other layer, by running it again on each input."""
    layer, (layer_input, *others), grad_output, inputs = call
    parameters, by_input = list(map(layer.get_parameter, updates)), []
    for one, its_grad in zip(layer_input.detach().chunk(inputs), grad_output.chunk(inputs), strict=True):
        with torch.enable_grad():
            by_input.append(torch.autograd.grad(layer(one, *others), parameters, its_grad, materialize_grads=True))
    by_parameter = zip(zip(*by_input, strict=True), updates.values(), strict=True)
    parts = [torch.stack(own).reshape(inputs, -1) @ update.reshape(len(update), -1).T for own, update in by_parameter]
    return torch.stack(parts).sum(dim=0)


def _survey(network: Network, example: np.ndarray) -> tuple[dict[str, int], bool]:
    """The multiply-adds of each counted layer, in order, and whether all of their outputs have a row per input."""
    work, rows = dict[str, int](), set[int]()

    def record(name: str, layer: nn.Module, _arguments: object, output: Tensor) -> None:
        work[name] = output.numel() // 2 * math.prod(getattr(layer.weight, "shape", ())[1:])
        rows.add(len(output))

    with _hooked(network, record), torch.no_grad():
        network(network.inputs(np.stack([example, example])))
    return work, rows == {2}


def _hooked(network: nn.Module, record: Callable[[str, nn.Module, Any, Tensor], Tensor | None]) -> ExitStack:
    def hook(name: str, layer: nn.Module, arguments: Any, by_name: dict[str, Any], output: Tensor) -> Tensor | None:
        return record(name, layer, (*arguments, *by_name.values()), output)

    hooks = ExitStack()
    for name, layer in network.named_modules():
        if has_neurons(layer):
            hooks.enter_context(layer.register_forward_hook(partial(hook, name), with_kwargs=True))
    return hooks
