"""Differentially private k-means. Each Lloyd step spends privacy budget, so their number is small and fixed."""

import math
from typing import ClassVar

import numpy as np

from fedcore.analyses.concepts.kmeans import Clusters, ClusterSums, nearest
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import ungrouped_collection_of
from fedcore.core.values import Array, Value
from fedcore.data.patients import patient_numbers
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site, seeded
from fedcore.protocol.tasks import Noise, Task, task
from fedcore.spec.concepts import ConceptSpec
from fedcore.spec.privacy import PrivacySpec, Spend

STEPS_BETWEEN_SPLITS = 2
# What a segment adds to its cluster's count. A single number needs less of the clip norm than hundreds of features do.
COUNT_WEIGHT = 0.3
MIN_MOVE = 0.1  # the least share of the distance to its noisy mean that a centroid moves
MAX_NORM = 0.99  # of a centroid, as the norm of a mean of unit vectors is at most 1


class NoisySums(Value):
    sums: Array  # (classes, K, features + 1). The last column is the count, times COUNT_WEIGHT.


@task("AssignWithNoise")
class AssignWithNoise(Task[NoisySums]):
    """One private Lloyd step. Per-cluster sums and counts leave, with noise that hides a patient or the site."""

    work: ClassVar[str] = "clusters"
    recipe: Recipe
    centroids: Array  # (classes, K, features)
    live: Array
    segments_per_image: int
    noise: Noise

    def run(self, site: Site) -> NoisySums:
        segments, total = ungrouped_collection_of(site, self.recipe), self.zero()
        patients, clusters = np.array(patient_numbers(segments.examples), np.int64), np.arange(self.live.shape[1])
        clip_norm = min(self.noise.bound, image_clip_norm(self.segments_per_image))
        for patient in np.unique(patients[segments.images]):
            by_class: dict[int, np.ndarray] = {}
            for image in np.unique(segments.images[patients[segments.images] == patient]):
                rows = _evenly_spaced(np.flatnonzero(segments.images == image), self.segments_per_image)
                label, points = segments.classes[rows[0]], np.nan_to_num(segments.embeddings[rows], posinf=0, neginf=0)
                members = nearest(points, self.centroids[label], self.live[label]) == clusters[:, None]
                own = members @ np.column_stack([points, np.full(len(rows), COUNT_WEIGHT)])
                by_class[label] = by_class.get(label, 0) + own
            contribution = np.stack(list(by_class.values()))
            scale = clip_norm / max(clip_norm, float(np.linalg.norm(contribution)))
            total.sums[list(by_class)] += contribution * scale
        return total

    def zero(self) -> NoisySums:
        return NoisySums(sums=np.zeros((*self.live.shape, self.recipe.features + 1)))

    def noise_asked(self) -> Noise:
        return self.noise


def _evenly_spaced(rows: np.ndarray, limit: int) -> np.ndarray:
    """Up to `limit` evenly spaced rows. A segmenter's first masks may all be of one size, or in one corner."""
    return rows[np.linspace(0, len(rows) - 1, min(limit, len(rows))).round().astype(int)]


def image_clip_norm(segments: int) -> float:
    """The clip norm of one image's contribution: its L2 norm if each segment is assigned to a different cluster."""
    return math.sqrt(segments * (1 + COUNT_WEIGHT**2))


def spend_of(spec: ConceptSpec, privacy: PrivacySpec) -> Spend:
    """The noise multiplier and the number of noisy steps, from which the privacy accountant computes ε."""
    steps = 2 + STEPS_BETWEEN_SPLITS * math.ceil(math.log2(int(spec.per_class)))
    return Spend(noise_multiplier=privacy.cluster_noise_multiplier or privacy.noise_multiplier, steps=steps)


async def cluster_with_noise(fed: Federation, recipe: Recipe, privacy: PrivacySpec, seed: int) -> Clusters:
    """Clusters with a fixed number of noisy Lloyd steps, splitting clusters as the usual initialisation does."""
    spend, per_image, classes = spend_of(recipe.spec, privacy), privacy.segments_per_image, len(recipe.classes)
    images = 1 if privacy.level == "record" else recipe.spec.images_per_class * math.sqrt(classes)
    noise = Noise(level=privacy.level, multiplier=spend.noise_multiplier, bound=images * image_clip_norm(per_image))
    noise_shares: float = len(fed.sites)  # the variance of the noise in the total, in units of `noise.std` squared
    if privacy.level == "site":
        noise_shares = noise_shares / privacy.threshold_among(len(fed.sites)) if fed.protection.masks_totals else 1

    async def step(fed: Federation, clusters: Clusters) -> Clusters:
        fed.announce("Clustering with noise" if clusters.steps else "Segmenting images", clusters.steps, spend.steps)
        if clusters.steps % STEPS_BETWEEN_SPLITS == 1 and clusters.steps < spend.steps - 1:
            clusters = clusters.split(seeded(seed, "split", str(clusters.steps)))
        centroids, live = clusters.centroids[:, 0], clusters.live[:, 0]
        assign = AssignWithNoise(
            recipe=recipe, centroids=centroids, live=live, segments_per_image=per_image, noise=noise
        )
        total = await fed.sum("assign", assign)
        return clusters.moved_to(denoised(total, centroids, live, noise.std * math.sqrt(noise_shares)))

    start = Clusters.one_each(classes, [int(recipe.spec.per_class)], recipe.features)
    return await fed.loop("noisy-kmeans", start, step, until=lambda clusters: clusters.steps == spend.steps)


def denoised(total: NoisySums, centroids: np.ndarray, live: np.ndarray, std: float) -> ClusterSums:
    """James–Stein shrinkage: a centroid moves only by the share of its shift that the noise does not explain.

    This follows James and Stein 1961. A cluster whose count could be noise is dropped, unless it is its class's
    largest.
    """
    counts = np.where(live, total.sums[..., -1] / COUNT_WEIGHT, -np.inf)
    is_kept = (counts > 2 * std / COUNT_WEIGHT) | (counts == counts.max(axis=1, keepdims=True))
    counts = counts.clip(min=1)[..., None]
    shifts = total.sums[..., :-1] / counts - centroids
    noise_fraction = centroids.shape[-1] * (std / counts) ** 2 / (shifts**2).sum(axis=-1, keepdims=True).clip(min=1e-30)
    moved = centroids + (1 - noise_fraction).clip(min=MIN_MOVE) * shifts
    moved *= MAX_NORM / np.linalg.norm(moved, axis=-1, keepdims=True).clip(min=MAX_NORM)
    rounded = np.rint(counts[..., 0]).astype(np.int64) * is_kept
    return ClusterSums(
        sums=(moved * rounded[..., None])[:, None], counts=rounded[:, None], spread=np.zeros(rounded.shape)[:, None]
    )
