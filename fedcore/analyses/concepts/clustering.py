"""Federated k-means: the tasks and rounds that turn the sites' segments into centroids with concept ids.

Clustering starts from scratch or from an earlier dictionary. The mathematics is in `kmeans`.
"""

import math
from collections.abc import Sequence
from itertools import count
from typing import Annotated, ClassVar

import numpy as np

from fedcore.analyses.concepts import changes
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.kmeans import Centres, Clusters, ClusterSums, assigned, silhouettes
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.bus.codec import MalformedError
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Array, Value
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site, seeded
from fedcore.protocol.sums import GROUPS
from fedcore.protocol.tasks import Task, task

AUTO_SIZES = (4, 6, 8, 11, 15, 20, 25)  # the values of K that `perClass: auto` tries
STEPS_BETWEEN_SPLITS, MAX_STEPS = 4, 100
MAX_SEARCHES, MAX_SEARCH_STEPS = 3, 12


@task("AssignSegments")
class AssignSegments(Task[ClusterSums]):
    """One Lloyd step on this site's groups of segments. Only each cluster's sum, count and spread leave the site."""

    work: ClassVar[str] = "clusters"
    recipe: Recipe
    centroids: Array  # (classes, restarts, K, features)
    live: Array
    cap: int | None = None  # the maximum weight of one site in a cluster, in segments

    def run(self, site: Site) -> ClusterSums:
        total = ClusterSums.of(*collection_of(site, self.recipe).by_group(), self.centroids, self.live)
        return total.capped(self.cap) if self.cap else total

    def zero(self) -> ClusterSums:
        return ClusterSums.zero(self.centroids)

    def validate_reply(self, reply: ClusterSums) -> None:
        if self.cap and reply.counts.max() > self.cap:
            raise MalformedError(f"It claims more than {self.cap} segments in a cluster.")
        if (np.linalg.norm(reply.sums, axis=-1) > 1.001 * reply.counts).any():
            raise MalformedError("Its sums are longer than so many unit vectors can make them.")


class Silhouettes(Value):
    sums: Array  # (classes, restarts, K)
    counts: Annotated[Array, GROUPS]


@task("MeasureSilhouettes")
class MeasureSilhouettes(Task[Silhouettes]):
    """Silhouette coefficients of this site's segments. Only their sum and count for each cluster leave the site."""

    work: ClassVar[str] = "clusters"
    recipe: Recipe
    centroids: Array
    live: Array
    total: ClusterSums  # summed over all sites

    def run(self, site: Site) -> Silhouettes:
        (means, classes, sizes), found = collection_of(site, self.recipe).by_group(), self.zero()
        for start, points, assignments in assigned(means, classes, self.centroids, self.live):
            coefficients = silhouettes(points, assignments, self.total.sums[start], self.total.counts[start])
            np.add.at(found.sums[start], assignments, coefficients * sizes[classes == start[0]])
            np.add.at(found.counts[start], assignments, sizes[classes == start[0]])
        return found

    def zero(self) -> Silhouettes:
        return Silhouettes(sums=np.zeros(self.live.shape), counts=np.zeros(self.live.shape, np.int64))


class Curves(Value):
    """The convergence and model-selection curves of one class."""

    scatter: list[float]  # a segment's mean squared distance to its centroid, after each step
    silhouettes: list[tuple[int, float]]  # by the number of clusters
    chosen: int  # the number of clusters that was chosen


class Clustering(Value):
    """The chosen clustering: each concept's centroid, id and silhouette, and each class's curves."""

    centres: Centres
    ids: list[str]
    silhouettes: list[float | None]  # of each concept
    curves: dict[str, Curves]


async def grow(fed: Federation, recipe: Recipe, seed: int) -> Clusters:
    """Initialises k-means without revealing any segment, by splitting the pooled mean until there are K clusters."""
    spec = recipe.spec
    sizes = [k for k in (AUTO_SIZES if spec.per_class == "auto" else [spec.per_class]) for _ in range(spec.restarts)]
    steps = STEPS_BETWEEN_SPLITS * (math.ceil(math.log2(max(sizes))) + 1)  # one spare split, for empty halves
    fed.announce("Segmenting images")  # the sites must do so before they can answer the first step
    unfitted = Clusters.one_each(len(recipe.classes), sizes, recipe.features)
    mean = unfitted.moved_to(await _sums(fed, recipe, unfitted))
    if not mean.counts.any():
        raise FedcoreError('No site kept any segment. Try "segmenter: patches" or "filter: none" in spec.concepts.')

    async def step(fed: Federation, clusters: Clusters) -> Clusters:
        fed.announce("Splitting clusters", clusters.steps - 1, steps)
        if (clusters.steps - 1) % STEPS_BETWEEN_SPLITS == 0:
            clusters = clusters.split(seeded(seed, "split", str(clusters.steps)))
        return clusters.moved_to(await _sums(fed, recipe, clusters))

    grown = await fed.loop("grow", mean, step, until=lambda clusters: clusters.steps > steps)
    return grown.model_copy(update={"settled": False})  # the cap on each site's weight has not been applied yet


async def cluster(fed: Federation, recipe: Recipe, start: Clusters, seed: int) -> Clusters:
    """Runs Lloyd steps until the centroids converge, or for at most MAX_STEPS."""

    async def step(fed: Federation, clusters: Clusters) -> Clusters:
        fed.announce("Clustering", clusters.steps - start.steps, MAX_STEPS)
        if clusters.steps > start.steps and clusters.can_split:  # a cluster has become empty
            clusters = clusters.split(seeded(seed, "split", str(clusters.steps)))
        return clusters.moved_to(await _sums(fed, recipe, clusters, recipe.spec.most_per_site))

    return await fed.loop("kmeans", start, step, until=lambda c: c.settled or c.steps == start.steps + MAX_STEPS)


async def warm_start(fed: Federation, recipe: Recipe, earlier: Dictionary, fresh: Clusters) -> Clusters:
    """Warm-starts k-means. Earlier concepts keep their indices, new ones follow, and a new class uses `fresh`."""
    fed.announce("Looking for new concepts")
    rows = [list(earlier.centres.centroids[earlier.of_class(name)]) for name in recipe.classes]
    for search in range(MAX_SEARCHES):
        found = await _search(fed.within(f"search-{search}"), recipe, _padded(rows, recipe))
        rows = [old + new for old, new in zip(rows, found, strict=True)]
        if not any(found):
            break
    known = _padded(rows, recipe, fresh.live.shape[2])
    live = changes.survivors(known, await _sums(fed.within("retire"), recipe, known))
    is_fresh, slots = ~live.any(axis=2), live.shape[2]
    if not (is_fresh & fresh.counts.any(axis=2)).any():
        return Clusters.at(known.centroids.repeat(recipe.spec.restarts, 1), live.repeat(recipe.spec.restarts, 1))

    def joined(carried: np.ndarray, grown: np.ndarray) -> np.ndarray:
        both = np.zeros((*grown.shape[:2], slots, *grown.shape[3:]), grown.dtype)
        both[:, :, : grown.shape[2]] = grown
        return np.where(is_fresh.reshape(-1, *[1] * (both.ndim - 1)), both, carried)

    return Clusters.at(joined(known.centroids, fresh.centroids), joined(live, fresh.live), is_fresh * fresh.wanted)


async def choose_clustering(
    fed: Federation, recipe: Recipe, clusters: Clusters, earlier: Dictionary | None
) -> Clustering:
    """Chooses each class's clustering: the restart with the least inertia, and the K with the best silhouette."""
    fed.announce("Measuring silhouettes")
    best = clusters.best_restarts(recipe.spec.restarts).merge_duplicates()
    total = await _sums(fed.within("final"), recipe, best)
    measure = MeasureSilhouettes(recipe=recipe, centroids=best.centroids, live=best.live, total=total)
    return clustering_of(recipe, best, await fed.sum("silhouettes", measure), earlier)


def clustering_of(
    recipe: Recipe, best: Clusters, measured: Silhouettes | None, earlier: Dictionary | None
) -> Clustering:
    """Picks each class's K by its mean silhouette, and gives its clusters their ids.

    A cluster that was carried over from the `earlier` dictionary keeps its id. Any other gets its class's next number.
    `measured` is None under differential privacy, where only one K is tried.
    """
    found = measured or Silhouettes(sums=np.zeros(best.live.shape), counts=best.counts)
    means, sizes = found.sums.sum(axis=2) / found.counts.sum(axis=2).clip(min=1), best.live.sum(axis=2)
    indices, ids, curves = [], list[str](), {}
    for label, (name, size) in enumerate(zip(recipe.classes, means.argmax(axis=1), strict=True)):
        order = np.argsort(-best.counts[label, size], kind="stable")[: sizes[label, size]].tolist()
        is_carried = earlier and not best.wanted[label, size]
        old = [earlier.ids[row] for row in earlier.of_class(name)] if earlier and is_carried else []
        order, numbers = sorted(order) if old else order, count(earlier.next_number(name) if earlier else 1)
        ids += [old[index] if index < len(old) else f"{name}/{next(numbers)}" for index in order]
        indices += [(label, size, index) for index in order]
        if order:
            # Merging can leave several values of K with the same number of clusters. The best of them is shown.
            by_size = list(dict(sorted(zip(sizes[label].tolist(), means[label].tolist(), strict=True))).items())
            scatter = best.history[:, label, size].tolist()
            curves[name] = Curves(scatter=scatter, silhouettes=by_size if measured else [], chosen=len(order))
    at = tuple(np.transpose(indices))
    each = (found.sums[at] / found.counts[at].clip(min=1)).tolist() if measured else [None] * len(ids)
    centres = Centres(centroids=best.centroids[at], classes=at[0])
    return Clustering(centres=centres, ids=ids, silhouettes=each, curves=curves)


async def _search(fed: Federation, recipe: Recipe, known: Clusters) -> list[list[np.ndarray]]:
    """Looks once for new concepts beside the `known` centroids. It returns each class's new centroids."""

    async def step(fed: Federation, search: Clusters) -> Clusters:
        return changes.move_candidates(search, await _sums(fed, recipe, search))

    start = changes.with_candidate_centroids(known, await _sums(fed, recipe, known))
    end = await fed.loop("scouts", start, step, until=lambda state: state.settled or state.steps == MAX_SEARCH_STEPS)
    return changes.new_centroids(end, await _sums(fed.within("final"), recipe, end), recipe.spec.least_images)


def _padded(rows: Sequence[Sequence[np.ndarray]], recipe: Recipe, min_width: int = 1) -> Clusters:
    """Clusters with one restart, from a list of centroids for each class. Shorter lists get unused slots."""
    live = np.arange(max(min_width, *map(len, rows))) < np.array([len(row) for row in rows])[:, None, None]
    centroids = np.zeros((*live.shape, recipe.features))
    centroids[live] = np.reshape([centroid for row in rows for centroid in row], (-1, recipe.features))
    return Clusters.at(centroids, live)


async def _sums(fed: Federation, recipe: Recipe, clusters: Clusters, cap: int | None = None) -> ClusterSums:
    assign = AssignSegments(recipe=recipe, centroids=clusters.centroids, live=clusters.live, cap=cap)
    return await fed.sum("assign", assign)
