"""Which of a site's segments belong to each concept."""

import numpy as np

from fedcore.concepts.kmeans import nearest
from fedcore.concepts.tcav import unit
from fedcore.values import Array, Value


class Centres(Value):
    centroids: Array  # (concepts, features)
    classes: Array  # (concepts,)

    def __len__(self) -> int:
        return len(self.classes)

    def owners(self, embeddings: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Each segment's concept, among those of its class; -1 if its class has none."""
        allowed = classes[:, None] == self.classes
        return np.where(allowed.any(axis=1), nearest(embeddings, self.centroids, allowed), -1)

    def cosines(self, concept: int, embeddings: np.ndarray) -> np.ndarray:
        return embeddings @ unit(self.centroids[concept])
