"""An input's descriptor: a few dozen numbers on its appearance, and on how it excites some layers of the model.

The mean of each channel over all positions tells sources apart in early layers, and subjects in later ones (Dong et al.
2022, "Neural Mean Discrepancy"). A few cosine coefficients stand for a layer's channels, as a random projection would.
The last layers are left out, as there the model's own training examples differ from new ones of the same source.
This module imports torch, so import it lazily.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from scipy.fft import dct
from torch import Tensor, nn

from fedcore.analyses.drift.reference import MAX_WIDTH
from fedcore.data import appearance
from fedcore.data.raster import picture_of
from fedcore.models.classifier import Classifier
from fedcore.models.networks import network_of
from fedcore.spec.model import BUILT_IN

DEPTHS = (0.2, 0.4, 0.6, 0.8)  # of the layers that are read, among all that the network calls


class Describer:
    """Computes descriptors with a model.

    Attributes:
        batch_size: The most inputs that `of_batch` takes. It is 1 unless the architecture is built in, as the layers
            of others need not have the examples on their first axis, and a text's padding would change its means.
    """

    def __init__(self, model: Classifier) -> None:
        self._network = network_of(model)
        self.batch_size = self._network.batch_size if model.card.architecture in BUILT_IN else 1

    def __call__(self, prepared: np.ndarray, text: str | None = None) -> np.ndarray:
        """The descriptor of one preprocessed input. For a text model, give the `text` too."""
        return self.of_batch(prepared[None], None if text is None else [text])[0]

    def of_batch(self, prepared: np.ndarray, texts: Sequence[str] | None = None) -> np.ndarray:
        """A descriptor in each row. The layers' coefficients are interleaved, so a prefix is a descriptor too."""
        looks = map(appearance.of_text, texts) if texts else (appearance.of_image(picture_of(one)) for one in prepared)
        by_layer = np.stack([_coefficients(means) for means in self._channel_means(prepared)], axis=2)
        return np.hstack([np.stack(list(looks)), by_layer.reshape(len(prepared), -1)])[:, :MAX_WIDTH]

    def _channel_means(self, prepared: np.ndarray) -> list[np.ndarray]:
        """The mean input of each channel, as (inputs, channels), to the convolution or linear layer at each depth.

        A model that has no such layer gives its outputs instead.
        """
        means: list[Tensor] = []

        def read(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            by_channel = inputs[0].movedim(-1 if isinstance(layer, nn.Linear) else 1, -1)
            means.append(by_channel.reshape(len(prepared), -1, by_channel.shape[-1]).mean(dim=1))

        with ExitStack() as hooks:
            for layer in self._network.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                    hooks.enter_context(layer.register_forward_pre_hook(read))
            outputs = self._network.logits(prepared)
        if not means:
            return [outputs.reshape(len(prepared), -1)] * len(DEPTHS)
        return [means[round(depth * (len(means) - 1))].double().cpu().numpy() for depth in DEPTHS]


def _coefficients(means: np.ndarray) -> np.ndarray:
    """The first cosine coefficients of each row. A square root first shortens the activations' long tails."""
    return dct(np.sign(means) * np.sqrt(np.abs(means)), n=max(means.shape[1], MAX_WIDTH), norm="ortho")[:, :MAX_WIDTH]
