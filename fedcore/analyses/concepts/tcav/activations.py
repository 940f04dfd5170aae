"""Looks into a network at one layer: its activations, and a logit's gradient there, both averaged over space."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from fedcore.models.layers import as_map, layer_named, logits_from
from fedcore.models.networks import Network


class _FarEnough(Exception):
    pass


class Probe:
    def __init__(self, network: Network, layer: str) -> None:
        self._network, self._layer = network, layer_named(network, layer, "spec.concepts.layer")

    @torch.inference_mode()
    def activations(self, framed: np.ndarray) -> np.ndarray:
        """(images, channels). The layers after the probe are not run."""
        found = []

        def keep(_module: object, _inputs: object, output: Tensor) -> None:
            found.append(_over_space(output))
            raise _FarEnough

        for batch in self._network.batches(framed):
            with suppress(_FarEnough), self._layer.register_forward_hook(keep):
                self._network(batch)
        return np.concatenate(found)

    def gradients(self, framed: np.ndarray, output: int) -> np.ndarray:
        """(images, channels)."""
        found = []
        for batch in self._network.batches(framed):
            logits, leaf = logits_from(self._network, self._layer, batch)
            found.append(_over_space(torch.autograd.grad(logits[:, output].sum(), leaf)[0]))
        return np.concatenate(found)

    def is_followed_by_a_line(self) -> bool:
        """If so, every image has the same gradient here, and every TCAV score is 0 or 1."""
        size = self._network.card.framing.size
        unlike = np.random.default_rng(0).integers(0, [[[[32]]], [[[256]]]], (2, size, size, 3)).astype(np.uint8)
        unlike[0, : size // 2] = 255
        first, second = self.gradients(unlike, self._network.card.outputs[0])
        return bool(np.abs(first - second).max() <= 1e-6 * np.abs(first).max())


def _over_space(tensor: Tensor) -> np.ndarray:
    return as_map(tensor).mean(dim=(2, 3)).double().cpu().numpy()
