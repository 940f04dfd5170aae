"""Reads one layer of a network: its activations, and a logit's gradient there, both averaged over space."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from fedcore.models.layers import as_map, layer_named, logits_from
from fedcore.models.networks import Network
from fedcore.models.predicting import explained_score


class _StopForward(Exception):
    pass


class Probe:
    def __init__(self, network: Network, layer: str) -> None:
        self._network, self._layer = network, layer_named(network, layer, "spec.concepts.layer")

    @torch.inference_mode()
    def activations(self, images: np.ndarray) -> np.ndarray:
        """The pooled activations (images, channels). The layers after the probe are not run."""
        found = []

        def keep(_module: object, _inputs: object, output: Tensor) -> None:
            found.append(_spatial_mean(output))
            raise _StopForward

        for batch in self._network.batches(images):
            with suppress(_StopForward), self._layer.register_forward_hook(keep):
                self._network(batch)
        return np.concatenate(found)

    def gradients(self, images: np.ndarray, output: int) -> np.ndarray:
        """The pooled gradients (images, channels) of the logit `output` with respect to the layer's activations."""
        found = []
        for batch in self._network.batches(images):
            logits, leaf = logits_from(self._network, self._layer, batch)
            scores = explained_score(self._network.card, logits, output)
            found.append(_spatial_mean(torch.autograd.grad(scores.sum(), leaf)[0]))
        return np.concatenate(found)

    def has_linear_head(self) -> bool:
        """Whether the rest of the network is linear. Then all gradients are equal, and every TCAV score is 0 or 1."""
        size = self._network.card.framing.size
        dissimilar = np.random.default_rng(0).integers(0, [[[[32]]], [[[256]]]], (2, size, size, 3)).astype(np.uint8)
        dissimilar[0, : size // 2] = 255
        first, second = self.gradients(dissimilar, self._network.card.outputs[0])
        return bool(np.abs(first - second).max() <= 1e-6 * np.abs(first).max())


def _spatial_mean(tensor: Tensor) -> np.ndarray:
    return as_map(tensor).mean(dim=(2, 3)).double().cpu().numpy()
