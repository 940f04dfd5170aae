"""TraceFL as its paper gives it: each layer runs again with each site's weights, and each neuron is weighed."""

from contextlib import ExitStack

import numpy as np
import torch
from torch import nn
from torch.func import functional_call

KINDS = ("Conv2d", "Linear", "LayerNorm", "Conv1D")


def site_by_site(network: nn.Module, sites: list[dict], inputs: torch.Tensor, output: int) -> np.ndarray:
    """(sites, trained layers), for one input. `sites` holds each one's own weights, by name."""
    seen = []

    def keep(layer, given, result):
        seen.append((layer, given[0].detach(), result if result.requires_grad else result.requires_grad_()))
        return result.clone()  # an in-place ReLU may follow

    names = {layer: name for name, layer in network.requires_grad_(False).named_modules()}
    with ExitStack() as hooks:
        for layer in names:
            if type(layer).__name__ in KINDS:
                hooks.enter_context(layer.register_forward_hook(keep))
        logit = network(inputs)[0, output]
    influences = torch.autograd.grad(logit, [result for _, _, result in seen], materialize_grads=True)

    scores = np.zeros((len(sites), len(seen)))
    with torch.no_grad():
        for index, ((layer, given, _), influence) in enumerate(zip(seen, influences, strict=True)):
            for row, weights in enumerate(sites):
                held = layer.named_parameters(recurse=False)
                own = {name: weights.get(f"{names[layer]}.{name}", frozen) for name, frozen in held}
                neurons = functional_call(layer, own, given) * influence
                scores[row, index] = 0.9 ** (len(seen) - 1 - index) * neurons.sum()
    return scores[:, [f"{names[layer]}.weight" in sites[0] for layer, _, _ in seen]]
