"""Which of a site's segments belong to each concept, which stand for it, and which it is set against."""

import numpy as np

from fedcore.bus.values import Array, Value
from fedcore.concepts.kmeans import nearest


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
        return embeddings @ self.centroids[concept] / np.linalg.norm(self.centroids[concept])

    def curated(self, embeddings: np.ndarray, classes: np.ndarray, most: int) -> list[np.ndarray]:
        """For each concept, the rows of its `most` nearest members, the nearest first."""
        owners = self.owners(embeddings, classes)
        members = [np.flatnonzero(owners == concept) for concept in range(len(self))]
        return [
            rows[np.argsort(-self.cosines(concept, embeddings[rows]), kind="stable")[:most]]
            for concept, rows in enumerate(members)
        ]

    def negatives(self, concept: int, curated: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
        """As many as it has itself: half from its class's other concepts, and half from other classes'.

        If one pool runs short, the other makes it up.
        """
        owners = np.repeat(np.arange(len(self)), [len(rows) for rows in curated])
        rows, is_kin = np.concatenate(curated), self.classes[owners] == self.classes[concept]
        kin, strangers = random.permutation(rows[is_kin & (owners != concept)]), random.permutation(rows[~is_kin])
        wanted = len(curated[concept])
        kin = kin[: max(wanted // 2, wanted - len(strangers))]
        return np.concatenate([kin, strangers[: wanted - len(kin)]])
