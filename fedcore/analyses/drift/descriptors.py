"""An input's descriptor: a few dozen numbers on its appearance, and on how it excites some layers of the model.

The mean of each channel over all positions tells sources apart in early layers, and subjects in later ones (Dong et al.
2022, "Neural Mean Discrepancy"). A few cosine coefficients stand for a layer's channels, as a random projection would.
The last layers are left out, as there the model's own training examples differ from new ones of the same source.
This module imports torch, so import it lazily.
"""

from contextlib import ExitStack

import numpy as np
from scipy.fft import dct
from torch import Tensor, nn

from fedcore.analyses.drift.reference import MAX_WIDTH
from fedcore.data import appearance
from fedcore.data.raster import picture_of
from fedcore.models.classifier import Classifier
from fedcore.models.networks import network_of

DEPTHS = (0.2, 0.4, 0.6, 0.8)  # of the layers that are read, among all that the network calls


class Describer:
    def __init__(self, model: Classifier) -> None:
        self._network = network_of(model)

    def __call__(self, prepared: np.ndarray, text: str | None = None) -> np.ndarray:
        """Of one preprocessed input. The layers take turns in it, so its beginning is a descriptor too."""
        looks = appearance.of_image(picture_of(prepared)) if text is None else appearance.of_text(text)
        by_layer = [_coefficients(means) for means in self._channel_means(prepared)]
        return np.concatenate([looks, np.stack(by_layer, axis=1).ravel()])[:MAX_WIDTH]

    def _channel_means(self, prepared: np.ndarray) -> list[np.ndarray]:
        """What the convolutions or linear layers at the `DEPTHS` are given. A model with none has only its outputs."""
        given: list[Tensor] = []

        def read(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            given.append(inputs[0].movedim(-1 if isinstance(layer, nn.Linear) else 1, 0))

        with ExitStack() as hooks:
            for layer in self._network.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                    hooks.enter_context(layer.register_forward_pre_hook(read))
            outputs = self._network.logits(prepared[None])
        if not given:
            return [outputs.ravel()] * len(DEPTHS)
        chosen = (given[round(depth * (len(given) - 1))] for depth in DEPTHS)
        return [layer.reshape(len(layer), -1).mean(dim=1).double().cpu().numpy() for layer in chosen]


def _coefficients(means: np.ndarray) -> np.ndarray:
    """The square root shortens the activations' long tails."""
    return dct(np.sign(means) * np.sqrt(np.abs(means)), n=max(len(means), MAX_WIDTH), norm="ortho")[:MAX_WIDTH]
