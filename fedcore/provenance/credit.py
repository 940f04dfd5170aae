"""Each site's credit for a prediction, apart from what all sites taught together.

A site's contribution to a tensor is a multiple of all sites' sum, and a rest at right angles to that. The multiple
mostly measures the site's size, and would put the largest site first for every class. So the sites share evenly what
the sum's direction added, and each keeps what its rest added. The total stays the same.
"""

import numpy as np

from fedcore.models.contributions import Contributions


class Credit:
    def __init__(self, whole: Contributions) -> None:
        self._parts = {tensor: whole.by_site[:, place] for tensor, place, _ in whole.layout.places()}
        self._excess = np.array([_beyond_an_even_share(part) for part in self._parts.values()])
        self._places = [place for _, place, _ in whole.layout.places()]

    def added(self, gradient: np.ndarray) -> np.ndarray:
        """(tensors, sites), in logits."""
        return np.array(
            [part @ gradient[at] for part, at in zip(self._parts.values(), self._places, strict=True)], float
        )

    def by_layer(self, added: np.ndarray) -> dict[str, np.ndarray]:
        layers: dict[str, np.ndarray] = {}
        for tensor, credit in zip(self._parts, added - self._excess * added.sum(axis=1, keepdims=True), strict=True):
            layer = tensor.rpartition(".")[0]
            layers[layer] = layers.get(layer, 0) + credit
        return layers


def _beyond_an_even_share(by_site: np.ndarray) -> np.ndarray:
    """Of the sum's direction. A site that never moved the tensor has no share."""
    along, has_moved = (by_site @ by_site.sum(axis=0)).astype(float), by_site.any(axis=1)
    return along / along.sum() - has_moved / has_moved.sum() if along.sum() > 0 else np.zeros(len(by_site))
