"""Finds what has entered the data since a dictionary was made, from its centroids alone.

Each old centroid was the mean of its segments. A new thing falls to some of them, and shifts their means towards it. So
a scout starts along each large shift and moves by Lloyd's steps, while the old centroids stay. It has found something
new if taking its segments away undoes the shifts. Taking away a part of what was always there would add to them.
"""

import numpy as np

from fedcore.concepts.kmeans import NUDGE, Clusters, ClusterSums
from fedcore.concepts.tcav import unit

SCOUTS = 6  # for each class
LEAST_SURPLUS = 0.8  # the share of a scout's segments that the old centroids cannot account for
SAME = 0.8  # a cosine from which a scout has only found a known concept that has drifted
GONE = 0.7  # a concept is retired when the mean of its segments is further from its centroid than this cosine


def scouts_for(known: Clusters, total: ClusterSums) -> Clusters:
    """From one restart to several. The first is as it was, and each other has a scout in a further, last place."""
    shifts = (total.sums - total.counts[..., None] * known.centroids)[:, 0]
    sizes = np.linalg.norm(shifts, axis=-1) / np.sqrt(total.counts[:, 0].clip(min=1))
    parents = np.arange(len(sizes))[:, None], np.argsort(-sizes, axis=1, kind="stable")[:, :SCOUTS]
    restarts = 1 + parents[1].shape[1]
    centroids = np.pad(known.centroids.repeat(restarts, axis=1), [(0, 0), (0, 0), (0, 1), (0, 0)])
    live = np.pad(known.live.repeat(restarts, axis=1), [(0, 0), (0, 0), (0, 1)])
    centroids[:, 1:, -1] = known.centroids[:, 0][parents] + NUDGE * unit(shifts[parents])
    live[:, 1:, -1] = sizes[parents] > 1e-6
    return Clusters.at(centroids, live)


def advanced(scouting: Clusters, total: ClusterSums) -> Clusters:
    """Only the scouts move."""
    moved = scouting.moved_to(total)
    centroids = np.concatenate([scouting.centroids[:, :, :-1], moved.centroids[:, :, -1:]], axis=2)
    return moved.model_copy(update={"centroids": centroids, "settled": np.allclose(centroids, scouting.centroids)})


def discoveries(scouting: Clusters, total: ClusterSums, fewest: int) -> list[list[np.ndarray]]:
    """For each class, the centroids of what is new. Each has at the `fewest` so many segments."""
    shifts = (total.sums - total.counts[..., None] * scouting.centroids)[:, :, :-1]
    taken = shifts[:, :1] - shifts
    size = (taken**2).sum(axis=(2, 3))
    surplus = (shifts[:, :1] * taken).sum(axis=(2, 3)) / size.clip(min=1e-12)
    found: list[list[np.ndarray]] = [[] for _ in size]
    for label, new in enumerate(found):
        old = scouting.centroids[label, 0][scouting.live[label, 0]]
        for scout in np.argsort(-size[label], kind="stable"):
            if (count := total.counts[label, scout, -1]) >= fewest and surplus[label, scout] >= LEAST_SURPLUS:
                centroid = total.sums[label, scout, -1] / count
                if (unit(np.vstack([old, *new])) @ unit(centroid)).max() < SAME:
                    new.append(centroid)
    return found


def survivors(known: Clusters, total: ClusterSums) -> np.ndarray:
    return known.live & ((unit(total.sums) * unit(known.centroids)).sum(axis=-1) >= GONE)
