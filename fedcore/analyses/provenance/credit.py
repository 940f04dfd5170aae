"""Each site's credit for a prediction: an even share of what all sites taught together, and what it alone taught.

A site's contribution to a tensor is a multiple of the sites' total, plus an orthogonal residual. The residuals add up
to nothing, so however they are weighed, the credits add up to the change in the score. They are weighed as TraceFL
weighs an update: by the finished model's gradient, and most in the last layers, which know the classes.
"""

import numpy as np

from fedcore.models.contributions import Contributions, Layout, excess_share, layer_of

DECAY = 0.5  # of a layer's weight, for each trained layer after it


def with_last_layers_stressed(gradient: np.ndarray, layout: Layout, delta: np.ndarray, change: float) -> np.ndarray:
    """The gradient with a weight for each layer. Along the weights' `delta`, it moves `change` logits in all."""
    layers = list(dict.fromkeys(map(layer_of, layout.parameters)))
    by_layer = {layer: DECAY**later for later, layer in enumerate(reversed(layers))}
    weights = np.array([by_layer.get(layer_of(tensor), 0) for tensor, _, _ in layout.places()])
    logits = np.abs([gradient[span] @ delta[span] for _, span, _ in layout.places()])
    weights *= abs(change) / (weights @ logits or 1)
    return gradient * np.repeat(np.float32(weights), [span.stop - span.start for _, span, _ in layout.places()])


class Credit:
    def __init__(self, whole: Contributions) -> None:
        self._by_site, self._spans = whole.by_site, {tensor: span for tensor, span, _ in whole.layout.places()}
        shares = np.array([_shares(whole.by_site[:, span]) for span in self._spans.values()])
        self._even, self._excess = shares.transpose(1, 0, 2)

    def added(self, gradient: np.ndarray) -> np.ndarray:
        """The logits (tensors, sites) that each site's contribution to each tensor added."""
        return np.array([self._by_site[:, span] @ gradient[span] for span in self._spans.values()], float)

    def by_layer(self, added: np.ndarray, stressed: np.ndarray) -> dict[str, np.ndarray]:
        """`added` is by the mean gradient along the path, and `stressed` is the gradient that weighs the residuals."""
        own = self.added(stressed)
        residuals = own - (self._even + self._excess) * own.sum(axis=1, keepdims=True)
        layers: dict[str, np.ndarray] = {}
        for tensor, credit in zip(self._spans, self._even * added.sum(axis=1, keepdims=True) + residuals, strict=True):
            layers[layer_of(tensor)] = layers.get(layer_of(tensor), 0) + credit
        return layers


def _shares(by_site: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of one tensor's total change: each site's even share, and by how much its true share exceeds that."""
    along, has_moved = (by_site @ by_site.sum(axis=0)).astype(float), by_site.any(axis=1)
    movers = int(has_moved.sum())
    return np.asarray(has_moved / max(1, movers)), excess_share(along, float(along.sum()), movers, has_moved)
