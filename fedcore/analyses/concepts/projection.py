"""A 2-D PCA projection of each class's concepts, over a histogram of all sites' segments."""

from typing import ClassVar

import numpy as np

from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.core.values import Array, Value
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Counts
from fedcore.protocol.tasks import Task, task

CELLS, MARGIN = 24, 1.3  # the cells along each side, and how far the map reaches beyond the furthest centroid


class Planes(Value):
    """For each class, the first two principal components of its centroids, scaled so that the map spans -1 to 1."""

    origins: Array  # (classes, features)
    axes: Array  # (classes, 2, features)

    @classmethod
    def through(cls, centres: Centres, classes: int) -> "Planes":
        features = centres.centroids.shape[1]
        planes = cls(origins=np.zeros((classes, features)), axes=np.zeros((classes, 2, features)))
        for label in np.unique(centres.classes):
            own = centres.centroids[centres.classes == label]
            planes.origins[label] = own.mean(axis=0)
            axes = np.linalg.svd(own - own.mean(axis=0), full_matrices=False)[2][:2]
            reach = np.abs((own - own.mean(axis=0)) @ axes.T).max()
            planes.axes[label, : len(axes)] = axes / (MARGIN * max(reach, 0.1))
        return planes

    def project(self, embeddings: np.ndarray, label: int) -> np.ndarray:
        return (embeddings - self.origins[label]) @ self.axes[label].T


@task("MapSegments")
class MapSegments(Task[Counts]):
    """Bins the projected segments, each at its group's mean. Only a coarse histogram per class leaves the site."""

    work: ClassVar[str] = "concepts"
    recipe: Recipe
    planes: Planes

    def run(self, site: Site) -> Counts:
        (means, classes, sizes), found = collection_of(site, self.recipe).by_group(), self.zero()
        for label, grid in enumerate(found.counts):
            cells = ((self.planes.project(means[classes == label], label) + 1) / 2 * CELLS).astype(int)
            np.add.at(grid, tuple(cells.clip(0, CELLS - 1).T), sizes[classes == label])
        return found

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.recipe.classes), CELLS, CELLS), np.int64))


class Projection(Value):
    counts: Array  # (classes, x, y)
    places: Array  # (concepts, 2): the centroids' coordinates


async def project_concepts(fed: Federation, recipe: Recipe, centres: Centres) -> Projection:
    planes = await fed.compute("planes", Planes, lambda: Planes.through(centres, len(recipe.classes)))
    coordinates = [planes.project(*pair) for pair in zip(centres.centroids, centres.classes, strict=True)]
    total = await fed.sum("map", MapSegments(recipe=recipe, planes=planes))
    return Projection(counts=total.counts, places=np.array(coordinates))
