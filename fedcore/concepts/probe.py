"""Looks into a network at one layer: its activations, and a logit's gradient there, both averaged over space."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from fedcore.errors import InputError, suggestion
from fedcore.models.networks import Network


class _FarEnough(Exception):
    pass


class Probe:
    def __init__(self, network: Network, layer: str) -> None:
        layers = dict(network.backbone.named_modules())
        if not layer or layer not in layers:
            blocks = [name for name, _ in network.backbone.named_children()]
            advice = suggestion(layer, list(layers)[1:] if "." in layer else blocks)
            raise InputError(f'spec.concepts.layer: {network.card.architecture} has no layer "{layer}". {advice}')
        self._network, self._layer = network.requires_grad_(False), layers[layer]

    @torch.inference_mode()
    def activations(self, framed: np.ndarray) -> np.ndarray:
        """(images, channels). The layers after the probe are not run."""
        found = []

        def keep(output: Tensor) -> Tensor:
            found.append(_over_space(output))
            raise _FarEnough

        for batch in self._network.batches(framed):
            with suppress(_FarEnough):
                self._forward(batch, keep)
        return np.concatenate(found)

    def gradients(self, framed: np.ndarray, output: int) -> np.ndarray:
        """(images, channels). Only the layers after the probe keep anything for the backward pass."""
        found, leaves = [], []

        def cut(activation: Tensor) -> Tensor:
            leaves.append(activation.detach().requires_grad_())
            return leaves[-1].clone()  # an in-place ReLU may follow

        for batch in self._network.batches(framed):
            logits = self._forward(batch, cut)
            found.append(_over_space(torch.autograd.grad(logits[:, output].sum(), leaves.pop())[0]))
        return np.concatenate(found)

    def is_followed_by_a_line(self) -> bool:
        """If so, every image has the same gradient here, and every TCAV score is 0 or 1."""
        size = self._network.card.framing.size
        unlike = np.random.default_rng(0).integers(0, [[[[32]]], [[[256]]]], (2, size, size, 3)).astype(np.uint8)
        unlike[0, : size // 2] = 255
        first, second = self.gradients(unlike, self._network.card.outputs[0])
        return bool(np.abs(first - second).max() <= 1e-6 * np.abs(first).max())

    def _forward(self, batch: Tensor, at_layer: Callable[[Tensor], Tensor]) -> Tensor:
        with self._layer.register_forward_hook(lambda _module, _inputs, output: at_layer(output)):
            return self._network(batch)


def _over_space(tensor: Tensor) -> np.ndarray:
    return tensor.reshape(*tensor.shape[:2], -1).mean(dim=2).double().cpu().numpy()
