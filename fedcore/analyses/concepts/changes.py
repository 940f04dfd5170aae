"""Finds what has entered the data since a dictionary was made, from its centroids alone.

Each old centroid was the mean of its segments. A new thing falls to some of them, and shifts their means towards it. So
a scout starts along each large shift and moves by Lloyd's steps, while the old centroids stay. It has found something
new if taking its segments away undoes the shifts. Taking away a part of what was always there would add to them.

What differs between two dictionaries.
"""

from typing import Literal

import numpy as np

from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.kmeans import NUDGE, Clusters, ClusterSums
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.core.errors import InputError, listing
from fedcore.core.values import Value

SCOUTS = 6  # for each class
MIN_SURPLUS = 0.8  # the share of a scout's segments that the old centroids cannot account for
SAME = 0.8  # a cosine from which a scout has only found a known concept that has drifted
GONE = 0.7  # a concept is retired when the mean of its segments is further from its centroid than this cosine
DRIFTED = 0.95  # a cosine between centroids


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
            if (count := total.counts[label, scout, -1]) >= fewest and surplus[label, scout] >= MIN_SURPLUS:
                centroid = total.sums[label, scout, -1] / count
                if (unit(np.vstack([old, *new])) @ unit(centroid)).max() < SAME:
                    new.append(centroid)
    return found


def survivors(known: Clusters, total: ClusterSums) -> np.ndarray:
    return known.live & ((unit(total.sums) * unit(known.centroids)).sum(axis=-1) >= GONE)


class Change(Value):
    status: Literal["same", "drifted", "new", "retired"]
    before: str | None = None  # its id
    after: str | None = None
    name: str | None = None
    cosine: float | None = None
    cav_cosine: float | None = None  # it means something only if both explain one model
    scores: tuple[float | None, float | None] = None, None  # TCAV, before and after


def check_comparable(one: Dictionary, other: Dictionary, names: str, advice: str) -> None:
    if differing := [setting for setting, value in one.space.items() if other.space[setting] != value]:
        raise InputError(f"{names} differ in {listing(differing)}, so their concepts cannot be compared. {advice}")


def changes(old: Dictionary, new: Dictionary) -> list[Change]:
    """Two versions of one dictionary are matched by id, and any others by their centroids."""
    cosines = unit(new.centres.centroids) @ unit(old.centres.centroids).T
    if old.mark in new.ancestors or new.mark in old.ancestors:
        partners = {row: old.ids.index(concept) for row, concept in enumerate(new.ids) if concept in old.ids}
    else:
        partners = _matched(old, new, cosines)
    has_like_cavs = (old.layer, old.cavs.shape[1]) == (new.layer, new.cavs.shape[1])
    found = []
    for row, concept in enumerate(new.ids):
        now = Change(status="new", after=concept, name=new.name_of(concept), scores=(None, new.scores.get(concept)))
        if (partner := partners.get(row)) is not None:
            has_cavs = has_like_cavs and new.cavs[row].any() and old.cavs[partner].any()
            matched = {
                "status": "drifted" if cosines[row, partner] < DRIFTED else "same",
                "before": old.ids[partner],
                "cosine": float(cosines[row, partner]),
                "cav_cosine": float(new.cavs[row] @ old.cavs[partner]) if has_cavs else None,
                "scores": (old.scores.get(old.ids[partner]), now.scores[1]),
            }
            now = now.model_copy(update=matched)
        found.append(now)
    return found + [
        Change(status="retired", before=concept, name=old.name_of(concept), scores=(old.scores.get(concept), None))
        for row, concept in enumerate(old.ids)
        if row not in partners.values()
    ]


def _matched(old: Dictionary, new: Dictionary, cosines: np.ndarray) -> dict[int, int]:
    from scipy.optimize import linear_sum_assignment

    partners = {}
    for name in new.recipe.classes:
        rows, columns = (np.array(one.of_class(name), int) for one in (new, old))
        gains = (cosines[np.ix_(rows, columns)] - GONE).clip(min=0)
        for row, column in zip(*linear_sum_assignment(gains, maximize=True), strict=True):
            if gains[row, column]:
                partners[int(rows[row])] = int(columns[column])
    return partners
