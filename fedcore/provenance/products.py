"""⟨Δ, ∂y/∂W⟩ of one layer, for every input and site, from what a batch's forward and backward pass leave behind.

torch only gives the sum of a batch's gradients, and a pass for each input is much slower than one for the batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

FEW_PLACES = 256  # of a convolution's map. With more, torch's own gradient is quicker than unfolding its patches.
BLOCK = 2**18  # numbers of one input's gradient that meet the updates at once, while they are still in the cache


class Call(NamedTuple):
    layer: nn.Module
    arguments: tuple[Any, ...]
    influence: Tensor  # ∂y/∂(the layer's output)
    inputs: int  # of the network. If several, they lie along the first axis.

    @property
    def can_wait(self) -> bool:
        """Is it cheap to keep, and plain enough to be `joined` with the layer's other calls?"""
        given, *others = self.arguments
        weights = sum(parameter.numel() for parameter in self.layer.parameters())
        is_small = 4 * (given.numel() + self.influence.numel()) < self.inputs * weights
        return is_small and not others and len(given) == len(self.influence) == self.inputs


def joined(calls: Sequence[Call]) -> Call:
    given, influence = torch.cat([call.arguments[0] for call in calls]), torch.cat([call.influence for call in calls])
    return Call(calls[0].layer, (given,), influence, len(given))


@torch.no_grad()
def products(call: Call, updates: Mapping[str, Tensor]) -> Tensor:
    """(inputs, sites). `updates` has a (sites, …) tensor for each of the layer's parameters that training changes."""
    layer, (given, *_), influence, inputs = call
    if "weight" not in updates:
        return _run_again(call, updates)
    if type(layer) is nn.Linear:  # a subclass may do anything
        influence = influence.reshape(inputs, -1, layer.out_features).mT
        total = _of_matrix(influence, given.reshape(inputs, -1, layer.in_features), updates["weight"])
    elif type(layer) is nn.Conv2d and _is_plain(layer) and len(given) == inputs:
        total = _of_convolution(layer, given, influence, updates["weight"])
    else:
        return _run_again(call, updates)
    return total + influence.flatten(2).sum(dim=2) @ updates["bias"].T if "bias" in updates else total


def _of_matrix(influence: Tensor, patches: Tensor, updates: Tensor) -> Tensor:
    """From (inputs, outputs, places), (inputs, places, features) and (sites, outputs, …)."""
    total, rows = influence.new_zeros(len(updates), len(influence)), max(1, BLOCK // patches.shape[2])
    for some, update in zip(influence.split(rows, dim=1), updates.flatten(2).split(rows, dim=1), strict=True):
        total += (update.transpose(0, 1) @ (some @ patches).permute(1, 2, 0)).sum(dim=0)  # beats one long product
    return total.T


def _of_convolution(layer: nn.Conv2d, given: Tensor, influence: Tensor, updates: Tensor) -> Tensor:
    geometry: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    if layer.groups == 1 and influence[0, 0].numel() <= FEW_PLACES:
        return _of_matrix(influence.flatten(2), _patches(layer, given), updates)
    gradients = [
        conv2d_weight(one, layer.weight.shape, its, groups=layer.groups, **geometry).flatten()
        for one, its in zip(given.split(1), influence.split(1), strict=True)
    ]
    return torch.stack(gradients) @ updates.flatten(1).T


def _patches(layer: nn.Conv2d, given: Tensor) -> Tensor:
    """(inputs, places, features), in one copy. torch's own unfold takes two, and is slow on small maps."""
    windows = nn.functional.pad(given, [int(side) for side in layer.padding[::-1] for _ in range(2)])
    for axis, size, stride, gap in zip((2, 3), layer.weight.shape[2:], layer.stride, layer.dilation, strict=True):
        windows = windows.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    return windows.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def _is_plain(layer: nn.Conv2d) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _run_again(call: Call, updates: Mapping[str, Tensor]) -> Tensor:
    layer, (given, *others), influence, inputs = call
    parameters, by_input = list(map(layer.get_parameter, updates)), []
    for one, its in zip(given.detach().chunk(inputs), influence.chunk(inputs), strict=True):
        with torch.enable_grad():
            by_input.append(torch.autograd.grad(layer(one, *others), parameters, its, materialize_grads=True))
    by_parameter = zip(zip(*by_input, strict=True), updates.values(), strict=True)
    parts = [torch.stack(own).reshape(inputs, -1) @ update.reshape(len(update), -1).T for own, update in by_parameter]
    return torch.stack(parts).sum(dim=0)
