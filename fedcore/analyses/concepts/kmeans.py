"""k-means from per-cluster sums and counts. Added over the sites, they give the exact Lloyd step on the pooled data.

No segment is ever picked as a centroid. Initialisation starts from the pooled mean and splits clusters until there are
K (Linde, Buzo and Gray 1980). All classes and restarts move in the same round, so array shapes begin with (classes,
restarts, K). A cluster's scatter is its inertia: the summed squared distance to its mean.
"""

from collections.abc import Iterator
from typing import Annotated, Self

import numpy as np

from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.core.values import Array, Value
from fedcore.protocol.sums import GROUPS

SPLIT_OFFSET = 1e-3  # how far apart the halves of a split start; only the offset's direction matters
DUPLICATE_COSINE = 0.98  # centroids with at least this cosine are merged
ALIKE_COSINE, ALIKE_GAP = 0.9, 0.6  # so are these, if their squared distance is under this share of their variance
MIN_SCATTER = 1e-4  # below this, a cluster is one point, or copies of one


class ClusterSums(Value):
    """The sum and count of each cluster's segments, which can be added over sites."""

    sums: Array  # (classes, restarts, K, features)
    counts: Annotated[Array, GROUPS]
    spread: Array  # the scatter within groups of segments, which no split can reduce

    @classmethod
    def zero(cls, centroids: np.ndarray) -> Self:
        shape = centroids.shape[:-1]
        return cls(sums=np.zeros(centroids.shape), counts=np.zeros(shape, np.int64), spread=np.zeros(shape))

    @classmethod
    def of(
        cls,
        means: np.ndarray,
        classes: np.ndarray,
        sizes: np.ndarray,
        centroids: np.ndarray,
        live: np.ndarray,
        is_in: np.ndarray | None = None,
    ) -> Self:
        """The sums of some groups of segments. Each group is assigned whole to the centroid nearest its mean.

        `is_in` (groups, restarts) is a mask of the groups that each restart uses. By default each uses all of them.
        """
        total, spread = cls.zero(centroids), np.where(sizes > 1, 1 - (means**2).sum(axis=1), 0)
        for start, points, assignments in assigned(means, classes, centroids, live):
            rows = classes == start[0]
            weights = (assignments == np.arange(centroids.shape[2])[:, None]) * sizes[rows]
            weights = weights if is_in is None else weights * is_in[rows, start[1]]
            total.sums[start], total.counts[start] = weights @ points, weights.sum(axis=1)
            total.spread[start] = weights @ spread[rows]
        return total

    def capped(self, max_count: int) -> "ClusterSums":
        """The same means, with each cluster's weight limited to `max_count` segments."""
        counts = self.counts.clip(max=max_count)
        share = counts / self.counts.clip(min=1)
        return ClusterSums(sums=self.sums * share[..., None], counts=counts, spread=self.spread * share)


class Clusters(Value):
    """The state of k-means for all classes and restarts, which is journalled after each step."""

    centroids: Array  # (classes, restarts, K, features)
    live: Array  # a mask of the K centroids that are in use
    counts: Array
    wanted: Array  # (classes, restarts): the target K. Clusters are split while there are fewer.
    history: Array  # (steps, classes, restarts): a segment's mean squared distance to its centroid
    settled: bool = False  # whether the last step left the centroids unchanged
    spread: Array | None = None  # as in the latest sums

    @classmethod
    def at(cls, centroids: np.ndarray, live: np.ndarray, wanted: np.ndarray | int = 0) -> Self:
        """A state with these centroids, before any step."""
        groups = live.shape[:2]
        counts, history = np.zeros(live.shape, np.int64), np.zeros((0, *groups))
        return cls(centroids=centroids, live=live, counts=counts, wanted=np.full(groups, wanted), history=history)

    @classmethod
    def one_each(cls, classes: int, sizes: list[int], features: int) -> Self:
        """One centroid per class, with a restart for each K in `sizes`. The first step moves it to the pooled mean."""
        live = np.zeros((classes, len(sizes), max(sizes)), bool)
        live[..., 0] = True
        return cls.at(np.zeros((*live.shape, features)), live, np.array(sizes))

    @property
    def steps(self) -> int:
        return len(self.history)

    @property
    def scatter(self) -> np.ndarray:
        """Each cluster's inertia. Embeddings have unit norm, so it follows from the centroid and the count."""
        return self.counts * (1 - (self.centroids**2).sum(axis=-1))

    @property
    def divisible_scatter(self) -> np.ndarray:
        """The scatter between groups of segments. A cluster of one group has none, and cannot be split."""
        return self.scatter if self.spread is None else self.scatter - self.spread

    @property
    def can_split(self) -> bool:
        is_short = np.count_nonzero(self.counts, axis=-1) < self.wanted
        return bool((is_short & (self.divisible_scatter > MIN_SCATTER).any(axis=-1)).any())

    def moved_to(self, total: ClusterSums) -> "Clusters":
        """The update half of a Lloyd step: each centroid moves to its cluster's mean, unless the cluster is empty."""
        counts = total.counts[..., None]
        centroids = np.where(counts > 0, total.sums / np.maximum(counts, 1), self.centroids)
        settled = np.allclose(centroids, self.centroids, rtol=0, atol=1e-12)
        update = {"centroids": centroids, "counts": total.counts, "spread": total.spread, "settled": settled}
        moved = self.model_copy(update=update)
        mean = moved.scatter.sum(axis=-1) / total.counts.sum(axis=-1).clip(min=1)
        return moved.model_copy(update={"history": np.concatenate([self.history, mean[None]])})

    def split(self, random: np.random.Generator) -> "Clusters":
        """Splits the clusters with the most scatter by random hyperplanes, into the unused or empty slots."""
        centroids, live, scatter = self.centroids.copy(), self.counts > 0, self.divisible_scatter
        for group in np.ndindex(live.shape[:2]):
            widest = [k for k in np.argsort(-scatter[group], kind="stable") if scatter[group][k] > MIN_SCATTER]
            for parent, child in zip(widest, np.flatnonzero(~live[group][: self.wanted[group]]), strict=False):
                offset = SPLIT_OFFSET * random.standard_normal(centroids.shape[-1])
                centroids[group][[parent, child]] = centroids[group][parent] + [offset, -offset]
                live[group][child] = True
        return self.model_copy(update={"centroids": centroids, "live": live, "settled": False})

    def best_restarts(self, restarts: int) -> "Clusters":
        """Keeps the restart with the least inertia from each block of `restarts`."""
        scatter = self.scatter.sum(axis=-1).reshape(len(self.live), -1, restarts)
        best = np.arange(len(self.live))[:, None], restarts * np.arange(scatter.shape[1]) + scatter.argmin(axis=-1)
        return Clusters(
            centroids=self.centroids[best],
            live=self.counts[best] > 0,
            counts=self.counts[best],
            wanted=self.wanted[best],
            history=self.history[:, *best],
        )

    def merge_duplicates(self) -> "Clusters":
        """Merges clusters that look alike, the nearest pair first.

        To reach K clusters, k-means may cut one concept into parts, and those are unstable.
        """
        centroids, counts = self.centroids.copy(), self.counts.copy()
        for group in zip(*np.nonzero(self.wanted), strict=True):
            own, sizes = centroids[group], counts[group]
            while pair := _most_alike(own, sizes):
                own[pair[0]], sizes[pair] = np.average(own[pair], 0, sizes[pair]), (sizes[pair].sum(), 0)
        return self.model_copy(update={"centroids": centroids, "counts": counts, "live": counts > 0})


def _most_alike(centroids: np.ndarray, counts: np.ndarray) -> list[int]:
    """The two clusters to merge next, if any. A cluster's variance follows from its centroid's norm."""
    cosines, squares = unit(centroids) @ unit(centroids).T, (centroids**2).sum(axis=1)
    gaps, variances = squares[:, None] + squares - 2 * centroids @ centroids.T, 1 - (squares[:, None] + squares) / 2
    are_alike = (cosines >= DUPLICATE_COSINE) | ((cosines >= ALIKE_COSINE) & (gaps < ALIKE_GAP * variances))
    pairs = np.argwhere(np.triu(are_alike & np.outer(counts > 0, counts > 0), 1))
    return pairs[cosines[*pairs.T].argmax()].tolist() if len(pairs) else []


def assigned(
    embeddings: np.ndarray, classes: np.ndarray, centroids: np.ndarray, live: np.ndarray
) -> Iterator[tuple[tuple[int, int], np.ndarray, np.ndarray]]:
    """Yields (class, restart), the class's points and their cluster assignments, for each restart with a cluster."""
    for label in np.unique(classes):
        points = embeddings[classes == label]
        for restart in np.flatnonzero(live[label].any(axis=1)).tolist():
            yield (label, restart), points, nearest(points, centroids[label, restart], live[label, restart])


def silhouettes(points: np.ndarray, assignments: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each point's silhouette by cosine distance, from all sites' `sums` and `counts`. A singleton's is 0.

    Between unit vectors, the mean distance from x to a cluster is 1 − x·sum / count.
    """
    distances, own = counts - points @ sums.T, assignments[:, None] == np.arange(len(counts))
    within = distances[own] / (counts[assignments] - 1).clip(min=1)  # x is at distance 0 from itself
    nearest_other = np.where(own | (counts == 0), np.inf, distances / counts.clip(min=1)).min(axis=1)
    is_defined = (counts[assignments] > 1) & np.isfinite(nearest_other)
    nearest_other = np.where(is_defined, nearest_other, 0)
    coefficients = (nearest_other - within) / np.maximum(within, nearest_other).clip(min=1e-12)
    return np.where(is_defined, coefficients, 0).clip(-1, 1)


def nearest(points: np.ndarray, centroids: np.ndarray, allowed: np.ndarray | bool = True) -> np.ndarray:
    """Each point's nearest centroid by L2 distance. The mask `allowed` is (centroids,) or (points, centroids)."""
    return np.where(allowed, (centroids**2).sum(axis=1) - points @ (2 * centroids.T), np.inf).argmin(axis=1)


class Centres(Value):
    """The final centroids, one for each concept, with their classes."""

    centroids: Array  # (concepts, features)
    classes: Array  # (concepts,)

    def __len__(self) -> int:
        return len(self.classes)

    def owners(self, embeddings: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Assigns each segment to the nearest concept of its class, or to -1 if its class has none."""
        allowed = classes[:, None] == self.classes
        return np.where(allowed.any(axis=1), nearest(embeddings, self.centroids, allowed), -1)

    def cosines(self, concept: int, embeddings: np.ndarray) -> np.ndarray:
        return embeddings @ unit(self.centroids[concept])
