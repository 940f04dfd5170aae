"""Finds patterns among all sites' patches, by the federated k-means of concept discovery.

One clustering takes the sites' common groups, and one for each class takes their marks. SAM2's concepts join them.
"""

from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from fedcore.analyses.concepts.findings import Findings
from fedcore.analyses.concepts.kmeans import Centres, Clusters, ClusterSums
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.analyses.patches import Patches, Sampling, centred, embedder
from fedcore.analyses.shortcuts import mining
from fedcore.core.values import Array, Value
from fedcore.data.regions import GRID
from fedcore.models.classifier import ModelConfig
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site, seeded
from fedcore.protocol.sums import GROUPS
from fedcore.protocol.tasks import R, Task, task
from fedcore.spec.shortcuts import PATCH_WIDTH

CLUSTERS, SPLITS, STEPS_PER_SPLIT = 48, 7, 3
MIN_EFFECT, MAX_CONCEPTS, SEGMENTS_PER_CONCEPT = 1.0, 6, 8  # the first is in logits
SAME_AS_MARK, SAME_AS_COMMON = 0.7, 0.9  # cosines, from which a pattern is one that has been found already


class Pattern(NamedTuple):
    vector: np.ndarray
    label: int | None = None  # the class in which it was found, unless it is common to all
    concept: str | None = None


class TokenSums(Value):
    sums: Array  # (..., features)
    counts: Annotated[Array, GROUPS]

    @classmethod
    def zero(cls, *shape: int) -> "TokenSums":
        return cls(sums=np.zeros((*shape, PATCH_WIDTH)), counts=np.zeros(shape, np.int64))


class PatchTask(Task[R]):
    work: ClassVar[str] = "patches"
    card: ModelConfig
    sampling: Sampling

    def patches(self, site: Site) -> Patches:
        return Patches(site, self.card, self.sampling)


@task("SumPatches")
class SumPatches(PatchTask[TokenSums]):
    """The sum of the images' mean patch tokens leaves, and their number."""

    def run(self, site: Site) -> TokenSums:
        total = self.zero()
        for tokens in self.patches(site).tokens:
            total.sums[0] += tokens.mean(axis=0, dtype=np.float32)
            total.counts[0] += 1
        return total

    def zero(self) -> TokenSums:
        return TokenSums.zero(1)


@task("AssignPatches")
class AssignPatches(PatchTask[ClusterSums]):
    """One Lloyd step on this site's groups of patches. Only each cluster's sum and count leave.

    The groups never change, and each is assigned whole, so the differences between steps show nothing finer.
    """

    centre: Array
    centroids: Array  # (classes and then one for the common groups, 1, K, features)
    live: Array

    def run(self, site: Site) -> ClusterSums:
        vectors, rows, patients = site.remember(f"groups of patches {self.sampling}", lambda: self._groups(site))
        return ClusterSums.of(vectors, rows, patients, self.centroids, self.live) if len(rows) else self.zero()

    def zero(self) -> ClusterSums:
        return ClusterSums.zero(self.centroids)

    def _groups(self, site: Site) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        patches, random = self.patches(site), seeded(0, "groups of patches")
        found = [(len(self.card.classes), *group) for group in mining.common_groups(patches, self.centre, random)]
        for label, is_member in mining.comparable(patches):
            site.progress(label, len(self.card.classes))
            found += [(label, *group) for group in mining.marks(patches, is_member, self.centre, random)]
        rows, vectors, patients = (np.array([one[at] for one in found]) for at in range(3))
        return vectors.astype(float), rows, patients


@task("SumConceptPatches")
class SumConceptPatches(PatchTask[TokenSums]):
    """For each of some concepts, the sum of the patch tokens within its typical segments leaves, and their number."""

    centre: Array
    recipe: Recipe
    centres: Centres
    concepts: list[int]

    def run(self, site: Site) -> TokenSums:
        segments, total = collection_of(site, self.recipe), self.zero()
        members = segments.members(self.centres, SEGMENTS_PER_CONCEPT)
        for row, concept in enumerate(self.concepts):
            for _, image, masks in segments.by_image(members[concept]):
                tokens = centred(embedder().patches([image])[0], self.centre)
                for mask in masks:
                    shares = Image.fromarray(mask.astype(np.float32)).resize((GRID, GRID), Image.Resampling.BOX)
                    total.sums[row] += unit(np.square(np.asarray(shares)).ravel() @ tokens)
                    total.counts[row] += 1
        return total

    def zero(self) -> TokenSums:
        return TokenSums.zero(len(self.concepts))


async def discover(
    fed: Federation, card: ModelConfig, sampling: Sampling, findings: Findings | None, seed: int
) -> tuple[np.ndarray, list[Pattern]]:
    """The mean token, and the distinct patterns around it."""
    fed.announce("Embedding patches")
    total = await fed.sum("centre", SumPatches(card=card, sampling=sampling))
    centre, steps = total.sums[0] / max(1, total.counts[0]), 1 + SPLITS * STEPS_PER_SPLIT

    async def step(fed: Federation, clusters: Clusters) -> Clusters:
        fed.announce("Clustering patches", clusters.steps, steps)
        if clusters.steps % STEPS_PER_SPLIT == 1:
            clusters = clusters.split(seeded(seed, "split", str(clusters.steps)))
        assign = AssignPatches(
            card=card, sampling=sampling, centre=centre, centroids=clusters.centroids, live=clusters.live
        )
        return clusters.moved_to(await fed.sum("assign", assign))

    start = Clusters.one_each(len(card.classes) + 1, [CLUSTERS], PATCH_WIDTH)
    end = await fed.loop("kmeans", start, step, until=lambda clusters: clusters.steps == steps)
    *by_class, common = (
        unit(centroids[np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]])
        for centroids, counts in zip(end.centroids[:, 0], end.counts[:, 0], strict=True)
    )
    found = [Pattern(vector, label) for label, vectors in enumerate(by_class) for vector in vectors]
    found += await _of_concepts(fed, card, sampling, centre, findings) if findings else []
    return centre, distinct([*found, *map(Pattern, common)])


async def _of_concepts(
    fed: Federation, card: ModelConfig, sampling: Sampling, centre: np.ndarray, findings: Findings
) -> list[Pattern]:
    """The concepts with the largest effects, as patterns of patches."""
    concepts, recipe, centres = findings.concepts, findings.dictionary.recipe, findings.dictionary.centres
    effects = {row: one.effect for row, one in enumerate(concepts) if one.effect and one.effect >= MIN_EFFECT}
    if not (chosen := sorted(effects, key=lambda row: -effects[row])[:MAX_CONCEPTS]):
        return []
    task = SumConceptPatches(
        card=card, sampling=sampling, centre=centre, recipe=recipe, centres=centres, concepts=chosen
    )
    total = await fed.sum("concepts", task)
    return [
        Pattern(unit(sums), card.classes.index(concepts[row].label), concepts[row].id)
        for row, sums, count in zip(chosen, total.sums, total.counts, strict=True)
        if count
    ]


def distinct(patterns: list[Pattern]) -> list[Pattern]:
    """Leaves out each pattern that is like an earlier one of its class, and gives that one its concept."""
    kept: list[Pattern] = []
    for one in patterns:
        for at, other in enumerate(kept):
            least = SAME_AS_COMMON if other.label is None else SAME_AS_MARK
            if one.label in (None, other.label) and one.vector @ other.vector >= least:
                kept[at] = other._replace(concept=other.concept or one.concept)
                break
        else:
            kept.append(one)
    return kept
