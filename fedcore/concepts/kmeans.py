"""k-means from sums and counts. Added over the sites, they give exactly Lloyd's step on the pooled embeddings.

No segment is ever picked as a centroid. The start is the pooled mean, and clusters are split until there are enough
(Linde, Buzo and Gray 1980). Every class and restart moves in the same round, so arrays begin (classes, restarts, K).
"""

from typing import Annotated, Self

import numpy as np

from fedcore.bus.values import Array, Value
from fedcore.federation.sums import Bounds

NUDGE = 1e-3  # how far apart the halves of a split start; only its direction matters
NO_SCATTER = 1e-4  # below this, a cluster is one point, or copies of one


class ClusterSums(Value):
    sums: Array  # (classes, restarts, K, features)
    counts: Annotated[Array, Bounds(low=0)]

    @classmethod
    def zero(cls, centroids: np.ndarray) -> Self:
        return cls(sums=np.zeros(centroids.shape), counts=np.zeros(centroids.shape[:-1], np.int64))

    @classmethod
    def of(cls, embeddings: np.ndarray, classes: np.ndarray, centroids: np.ndarray, live: np.ndarray) -> Self:
        total = cls.zero(centroids)
        for label in np.unique(classes):
            points = embeddings[classes == label]
            for restart in range(centroids.shape[1]):
                owners = nearest(points, centroids[label, restart], live[label, restart])
                members = owners == np.arange(centroids.shape[2])[:, None]
                total.sums[label, restart], total.counts[label, restart] = members @ points, members.sum(axis=1)
        return total


class Clusters(Value):
    centroids: Array  # (classes, restarts, K, features)
    live: Array  # which of the K are in use
    counts: Array
    steps: int = 0
    settled: bool = False

    @classmethod
    def one_each(cls, classes: int, restarts: int, k: int, features: int) -> Self:
        """Its first step moves the one live centroid to the class's pooled mean."""
        live = np.zeros((classes, restarts, k), bool)
        live[..., 0] = True
        return cls(centroids=np.zeros((*live.shape, features)), live=live, counts=np.zeros(live.shape, np.int64))

    @property
    def scatter(self) -> np.ndarray:
        """Each cluster's summed squared distance to its mean. Embeddings have length 1, so it needs no further sum."""
        return self.counts * (1 - (self.centroids**2).sum(axis=-1))

    def moved_to(self, total: ClusterSums) -> "Clusters":
        counts = total.counts[..., None]
        centroids = np.where(counts > 0, total.sums / np.maximum(counts, 1), self.centroids)
        settled = np.allclose(centroids, self.centroids, rtol=0, atol=1e-12)
        return Clusters(centroids=centroids, live=self.live, counts=total.counts, steps=self.steps + 1, settled=settled)

    def split(self, random: np.random.Generator) -> "Clusters":
        """Halves the most scattered clusters by random planes, into the places that are unused or have run empty."""
        centroids, live, scatter = self.centroids.copy(), self.counts > 0, self.scatter
        for group in np.ndindex(live.shape[:2]):
            widest = [k for k in np.argsort(-scatter[group], kind="stable") if scatter[group][k] > NO_SCATTER]
            for parent, child in zip(widest, np.flatnonzero(~live[group]), strict=False):
                nudge = NUDGE * random.standard_normal(centroids.shape[-1])
                centroids[group][[parent, child]] = centroids[group][parent] + [nudge, -nudge]
                live[group][child] = True
        return Clusters(centroids=centroids, live=live, counts=self.counts, steps=self.steps)

    def tightest(self) -> tuple[np.ndarray, np.ndarray]:
        """From each class's best restart, largest first: the centroids (concepts, features), and their classes."""
        centroids, classes = [], []
        for label, restart in enumerate(self.scatter.sum(axis=-1).argmin(axis=-1)):
            counts = self.counts[label, restart]
            order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
            centroids.append(self.centroids[label, restart, order])
            classes.append(np.full(len(order), label))
        return np.concatenate(centroids), np.concatenate(classes)


def nearest(points: np.ndarray, centroids: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """By Euclidean distance. `allowed` is (centroids,), or (points, centroids)."""
    return np.where(allowed, (centroids**2).sum(axis=1) - 2 * points @ centroids.T, np.inf).argmin(axis=1)
