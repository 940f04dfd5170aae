"""A concept's stability: whether clustering finds it again in a random half of the patients (Hennig 2007).

k-means always gives clusters, also in a continuum, where their borders are arbitrary. So each class is clustered afresh
on several halves. A concept's stability is its mean Jaccard overlap with the most similar cluster of each.
"""

import math
from typing import ClassVar

import numpy as np

from fedcore.analyses.concepts.clustering import STEPS_BETWEEN_SPLITS, AssignSegments
from fedcore.analyses.concepts.kmeans import Centres, Clusters, ClusterSums, assigned
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.core.values import Array
from fedcore.data.manifest import uniform
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site, seeded
from fedcore.protocol.sums import Counts
from fedcore.protocol.tasks import Task, task

HALVES = 6
MIN_STABILITY = 0.5  # below which Hennig calls a cluster dissolved


@task("AssignHalves")
class AssignHalves(AssignSegments):
    """One Lloyd step on each half of this site's groups of segments. Each cluster's sum, count and spread leave."""

    def run(self, site: Site) -> ClusterSums:
        segments = collection_of(site, self.recipe)
        patients = [segments.examples[image].unit for image in segments.images[np.unique(segments.groups)]]
        halves = {one: [uniform(one, f"half {half}") < 0.5 for half in range(HALVES)] for one in set(patients)}
        is_in = np.reshape([halves[one] for one in patients], (-1, HALVES)).astype(bool)
        return ClusterSums.of(*segments.by_group(), self.centroids, self.live, is_in)


@task("CountOverlaps")
class CountOverlaps(Task[Counts]):
    """Counts each concept's segments in each half's clusters. Only those counts leave the site."""

    work: ClassVar[str] = "clusters"
    recipe: Recipe
    centres: Centres
    centroids: Array
    live: Array

    def run(self, site: Site) -> Counts:
        (means, classes, sizes), found = collection_of(site, self.recipe).by_group(), self.zero()
        concepts = self.centres.owners(means, classes)
        for (label, half), _, clusters in assigned(means, classes, self.centroids, self.live):
            np.add.at(found.counts[:, half], (concepts[classes == label], clusters), sizes[classes == label])
        return found

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.centres), *self.live.shape[1:]), np.int64))


async def stabilities(fed: Federation, recipe: Recipe, centres: Centres, seed: int) -> list[float]:
    """Each concept's stability, from 0 to 1. The halves take the place of the restarts of k-means."""
    sizes = np.bincount(centres.classes, minlength=len(recipe.classes))
    start = Clusters.one_each(len(sizes), [sizes.max()] * HALVES, recipe.features)
    start = start.model_copy(
        update={"wanted": np.tile(sizes[:, None], HALVES), "live": start.live & (sizes > 0)[:, None, None]}
    )
    steps = 1 + STEPS_BETWEEN_SPLITS * (math.ceil(math.log2(sizes.max())) + 1)

    async def step(fed: Federation, clusters: Clusters) -> Clusters:
        fed.announce("Clustering again on halves", clusters.steps, steps)
        if clusters.steps % STEPS_BETWEEN_SPLITS == 1:
            clusters = clusters.split(seeded(seed, "split of halves", str(clusters.steps)))
        assign = AssignHalves(recipe=recipe, centroids=clusters.centroids, live=clusters.live)
        return clusters.moved_to(await fed.sum("assign", assign))

    end = await fed.loop("halves", start, step, until=lambda c: c.steps == steps or (c.settled and not c.can_split))
    count = CountOverlaps(recipe=recipe, centres=centres, centroids=end.centroids, live=end.counts > 0)
    return mean_jaccard((await fed.sum("overlaps", count)).counts, centres.classes).tolist()


def mean_jaccard(overlaps: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each concept's Jaccard overlap with its most similar cluster, averaged over the halves.

    `overlaps` counts shared segments, as (concepts, halves, clusters of the concept's class).
    """
    cluster_sizes = np.einsum("ab,bhk->ahk", (classes[:, None] == classes).astype(int), overlaps)
    unions = overlaps.sum(axis=2, keepdims=True) + cluster_sizes - overlaps
    return (overlaps / unions.clip(min=1)).max(axis=2).mean(axis=1)
