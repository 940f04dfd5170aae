"""k-means with differential privacy. Every step spends some, so there are few, and their number is fixed beforehand."""

import math
from typing import ClassVar

import numpy as np

from fedcore.analyses.concepts.kmeans import Clusters, ClusterSums, nearest
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import ungrouped_collection_of
from fedcore.core.values import Array, Value
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site, seeded
from fedcore.protocol.tasks import Noise, Task, task
from fedcore.spec.concepts import ConceptSpec
from fedcore.spec.privacy import PrivacySpec, Spend

STEPS_BETWEEN_SPLITS = 2
COUNT = 0.3  # what a segment adds to a count. Being one number, that needs less of the bound than a sum of hundreds.
MIN_MOVE, LONGEST = 0.1, 0.99  # of the way to a noisy mean; of a centroid, as a mean of unit vectors is no longer


class NoisySums(Value):
    sums: Array  # (classes, K, features + 1). The last is the count, times COUNT.


@task("AssignWithNoise")
class AssignWithNoise(Task[NoisySums]):
    """One Lloyd step. Per-cluster sums and counts leave, with noise that hides any one image, or the whole site."""

    work: ClassVar[str] = "clusters"
    recipe: Recipe
    centroids: Array  # (classes, K, features)
    live: Array
    segments_per_image: int
    noise: Noise

    def run(self, site: Site) -> NoisySums:
        segments, total = ungrouped_collection_of(site, self.recipe), self.zero()
        for image in np.unique(segments.images):
            rows = _spread(np.flatnonzero(segments.images == image), self.segments_per_image)
            label, points = segments.classes[rows[0]], np.nan_to_num(segments.embeddings[rows], posinf=0, neginf=0)
            members = nearest(points, self.centroids[label], self.live[label]) == np.arange(self.live.shape[1])[:, None]
            part = members @ np.column_stack([points, np.full(len(rows), COUNT)])
            bound = min(self.noise.bound, bound_of_an_image(self.segments_per_image))
            total.sums[label] += part * (bound / max(bound, float(np.linalg.norm(part))))
        return total

    def zero(self) -> NoisySums:
        return NoisySums(sums=np.zeros((*self.live.shape, self.recipe.features + 1)))

    def noise_asked(self) -> Noise:
        return self.noise


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    """A segmenter's first masks may all be of one size, or in one corner."""
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]


def bound_of_an_image(segments: int) -> float:
    """Its part has this length if each segment falls to another cluster. A longer one is scaled down."""
    return math.sqrt(segments * (1 + COUNT**2))


def spend_of(spec: ConceptSpec, privacy: PrivacySpec) -> Spend:
    steps = 2 + STEPS_BETWEEN_SPLITS * math.ceil(math.log2(int(spec.per_class)))
    return Spend(noise_multiplier=privacy.cluster_noise_multiplier or privacy.noise_multiplier, steps=steps)


async def cluster_with_noise(fed: Federation, recipe: Recipe, privacy: PrivacySpec, seed: int) -> Clusters:
    spend, most, classes = spend_of(recipe.spec, privacy), privacy.segments_per_image, len(recipe.classes)
    images = 1 if privacy.level == "record" else recipe.spec.images_per_class * math.sqrt(classes)
    noise = Noise(level=privacy.level, multiplier=spend.noise_multiplier, bound=images * bound_of_an_image(most))
    adders: float = len(fed.sites)
    if privacy.level == "site":
        adders = adders / privacy.threshold_among(len(fed.sites)) if fed.protection.masks_totals else 1

    async def step(fed: Federation, clusters: Clusters) -> Clusters:
        fed.announce("Clustering with noise" if clusters.steps else "Segmenting images", clusters.steps, spend.steps)
        if clusters.steps % STEPS_BETWEEN_SPLITS == 1 and clusters.steps < spend.steps - 1:
            clusters = clusters.split(seeded(seed, "split", str(clusters.steps)))
        centroids, live = clusters.centroids[:, 0], clusters.live[:, 0]
        assign = AssignWithNoise(recipe=recipe, centroids=centroids, live=live, segments_per_image=most, noise=noise)
        total = await fed.sum("assign", assign)
        return clusters.moved_to(denoised(total, centroids, live, noise.deviation * math.sqrt(adders)))

    start = Clusters.one_each(classes, [int(recipe.spec.per_class)], recipe.features)
    return await fed.loop("noisy-kmeans", start, step, until=lambda clusters: clusters.steps == spend.steps)


def denoised(total: NoisySums, centroids: np.ndarray, live: np.ndarray, deviation: float) -> ClusterSums:
    """A centroid moves only by the share of its shift that noise does not explain (James and Stein 1961).

    A cluster whose count could be noise is given up, unless it is its class's largest.
    """
    counts = np.where(live, total.sums[..., -1] / COUNT, -np.inf)
    is_kept = (counts > 2 * deviation / COUNT) | (counts == counts.max(axis=1, keepdims=True))
    counts = counts.clip(min=1)[..., None]
    shifts = total.sums[..., :-1] / counts - centroids
    of_noise = centroids.shape[-1] * (deviation / counts) ** 2 / (shifts**2).sum(axis=-1, keepdims=True).clip(min=1e-30)
    moved = centroids + (1 - of_noise).clip(min=MIN_MOVE) * shifts
    moved *= LONGEST / np.linalg.norm(moved, axis=-1, keepdims=True).clip(min=LONGEST)
    whole = np.rint(counts[..., 0]).astype(np.int64) * is_kept
    return ClusterSums(
        sums=(moved * whole[..., None])[:, None], counts=whole[:, None], spread=np.zeros(whole.shape)[:, None]
    )
