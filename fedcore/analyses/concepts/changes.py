"""Concept drift: finds the concepts that are new since an earlier dictionary, and compares two dictionaries.

The search needs only the old centroids. Each was the mean of its segments, so segments of a new kind shift the means of
the clusters that they are assigned to. A candidate centroid starts along each large shift and moves by Lloyd steps,
while the old centroids stay fixed. It is a new concept if removing its segments undoes the shifts. Removing part of an
old concept would enlarge them.
"""

from typing import Literal

import numpy as np

from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.kmeans import SPLIT_OFFSET, Clusters, ClusterSums
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.core.errors import InputError, listing
from fedcore.core.values import Value

CANDIDATE_CENTROIDS = 6  # for each class
MIN_SURPLUS = 0.8  # the share of a candidate's segments that the old centroids cannot account for
SAME_COSINE = 0.8  # the cosine above which a candidate is only a known concept that has drifted
RETIRED_COSINE = 0.7  # a concept is retired when the cosine between its centroid and its segments' mean is below this
DRIFTED_COSINE = 0.95  # a concept has drifted when the cosine between its old and new centroids is below this


def with_candidate_centroids(known: Clusters, total: ClusterSums) -> Clusters:
    """Expands one restart to several. The first is unchanged, and each other has a candidate as its last centroid."""
    shifts = (total.sums - total.counts[..., None] * known.centroids)[:, 0]
    sizes = np.linalg.norm(shifts, axis=-1) / np.sqrt(total.counts[:, 0].clip(min=1))
    parents = np.arange(len(sizes))[:, None], np.argsort(-sizes, axis=1, kind="stable")[:, :CANDIDATE_CENTROIDS]
    restarts = 1 + parents[1].shape[1]
    centroids = np.pad(known.centroids.repeat(restarts, axis=1), [(0, 0), (0, 0), (0, 1), (0, 0)])
    live = np.pad(known.live.repeat(restarts, axis=1), [(0, 0), (0, 0), (0, 1)])
    centroids[:, 1:, -1] = known.centroids[:, 0][parents] + SPLIT_OFFSET * unit(shifts[parents])
    live[:, 1:, -1] = sizes[parents] > 1e-6
    return Clusters.at(centroids, live)


def move_candidates(search: Clusters, total: ClusterSums) -> Clusters:
    """One Lloyd step in which only the candidate centroids move."""
    moved = search.moved_to(total)
    centroids = np.concatenate([search.centroids[:, :, :-1], moved.centroids[:, :, -1:]], axis=2)
    return moved.model_copy(update={"centroids": centroids, "settled": np.allclose(centroids, search.centroids)})


def new_centroids(search: Clusters, total: ClusterSums, min_segments: int) -> list[list[np.ndarray]]:
    """For each class, the centroids of its new concepts. Each has at least `min_segments` segments."""
    shifts = (total.sums - total.counts[..., None] * search.centroids)[:, :, :-1]
    taken = shifts[:, :1] - shifts  # the part of the old clusters' shifts that goes with each candidate's segments
    size = (taken**2).sum(axis=(2, 3))
    surplus = (shifts[:, :1] * taken).sum(axis=(2, 3)) / size.clip(min=1e-12)
    found: list[list[np.ndarray]] = [[] for _ in size]
    for label, new in enumerate(found):
        old = search.centroids[label, 0][search.live[label, 0]]
        for candidate in np.argsort(-size[label], kind="stable"):
            count = total.counts[label, candidate, -1]
            if count >= min_segments and surplus[label, candidate] >= MIN_SURPLUS:
                centroid = total.sums[label, candidate, -1] / count
                if (unit(np.vstack([old, *new])) @ unit(centroid)).max() < SAME_COSINE:
                    new.append(centroid)
    return found


def survivors(known: Clusters, total: ClusterSums) -> np.ndarray:
    """A mask of the known concepts whose segments still lie near their centroids."""
    return known.live & ((unit(total.sums) * unit(known.centroids)).sum(axis=-1) >= RETIRED_COSINE)


class Change(Value):
    """How one concept differs between two dictionaries."""

    status: Literal["same", "drifted", "new", "retired"]
    before: str | None = None  # the concept's id in the old dictionary
    after: str | None = None
    name: str | None = None
    cosine: float | None = None
    cav_cosine: float | None = None  # meaningful only if both dictionaries explain the same model
    scores: tuple[float | None, float | None] = None, None  # TCAV, before and after


def check_comparable(one: Dictionary, other: Dictionary, names: str, advice: str) -> None:
    if differing := [setting for setting, value in one.space.items() if other.space[setting] != value]:
        raise InputError(f"{names} differ in {listing(differing)}, so their concepts cannot be compared. {advice}")


def changes(old: Dictionary, new: Dictionary) -> list[Change]:
    """Compares two dictionaries. Versions of one dictionary are matched by id, and any others by their centroids."""
    cosines = unit(new.centres.centroids) @ unit(old.centres.centroids).T
    if old.fingerprint in new.ancestors or new.fingerprint in old.ancestors:
        matches = {row: old.ids.index(concept) for row, concept in enumerate(new.ids) if concept in old.ids}
    else:
        matches = _matched(old, new, cosines)
    has_like_cavs = (old.layer, old.cavs.shape[1]) == (new.layer, new.cavs.shape[1])
    found = []
    for row, concept in enumerate(new.ids):
        now = Change(status="new", after=concept, name=new.name_of(concept), scores=(None, new.scores.get(concept)))
        if (match := matches.get(row)) is not None:
            has_cavs = has_like_cavs and new.cavs[row].any() and old.cavs[match].any()
            matched = {
                "status": "drifted" if cosines[row, match] < DRIFTED_COSINE else "same",
                "before": old.ids[match],
                "cosine": float(cosines[row, match]),
                "cav_cosine": float(new.cavs[row] @ old.cavs[match]) if has_cavs else None,
                "scores": (old.scores.get(old.ids[match]), now.scores[1]),
            }
            now = now.model_copy(update=matched)
        found.append(now)
    return found + [
        Change(status="retired", before=concept, name=old.name_of(concept), scores=(old.scores.get(concept), None))
        for row, concept in enumerate(old.ids)
        if row not in matches.values()
    ]


def _matched(old: Dictionary, new: Dictionary, cosines: np.ndarray) -> dict[int, int]:
    """Pairs the concepts of each class by the best assignment of centroids. It maps new rows to old rows."""
    from scipy.optimize import linear_sum_assignment

    matches = {}
    for name in new.recipe.classes:
        rows, columns = (np.array(one.of_class(name), int) for one in (new, old))
        gains = (cosines[np.ix_(rows, columns)] - RETIRED_COSINE).clip(min=0)
        for row, column in zip(*linear_sum_assignment(gains, maximize=True), strict=True):
            if gains[row, column]:
                matches[int(rows[row])] = int(columns[column])
    return matches
