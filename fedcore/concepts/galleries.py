"""Pictures of concepts: thumbnails where a site lets them leave, a page at the site where not, and a map of all."""

import base64
from typing import ClassVar

import numpy as np
import structlog
from pydantic import Field, FiniteFloat

from fedcore.concepts.centres import Centres
from fedcore.concepts.collection import collection_of
from fedcore.concepts.curation import Curation, Tallies
from fedcore.concepts.recipe import Recipe
from fedcore.concepts.segments import thumbnail
from fedcore.federation.site import Site
from fedcore.federation.steps import Federation
from fedcore.federation.tasks import Task, task
from fedcore.files import write_private
from fedcore.values import Array, Value

PICTURES = 10  # of each concept
CELLS, MARGIN = 24, 1.3  # along a side of the map, and how far it reaches beyond the furthest centroid
PAGE = """<!doctype html><meta charset="utf-8"><title>Concepts at {{ site }}</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:">
<h1>Concepts at {{ site }}</h1><p>These pictures have not left the site.</p>
{% for title, pictures in rows if pictures %}<h2>{{ title }}</h2>
{% for jpeg in pictures %}<img src="data:image/jpeg;base64,{{ jpeg }}" alt="A segment"> {% endfor %}{% endfor %}"""

log = structlog.get_logger()


class Picture(Value):
    concept: int
    typicality: FiniteFloat
    jpeg: bytes = Field(max_length=2**16)


class Pictures(Value):
    pictures: list[Picture]


def _pictures(site: Site, curation: Curation) -> list[Picture]:
    """Also of what each prompt has picked. A user knows what a folder of examples holds."""
    segments = collection_of(site, curation.recipe)
    shown = dict(enumerate(segments.typical(curation.centres, PICTURES)))
    for concept, own in enumerate(curation.recipe.spec.own or (), len(shown)):
        if own.prompt:
            rows, typicality = curation.specimens(site).candidates[concept]
            shown[concept] = rows[:PICTURES], typicality[:PICTURES]
    jpegs = {
        row: thumbnail(image, mask)
        for rows, image, masks in segments.by_image(np.unique(np.concatenate([rows for rows, _ in shown.values()])))
        for row, mask in zip(rows, masks, strict=True)
    }
    return [
        Picture(concept=concept, typicality=typicality, jpeg=jpegs[row])
        for concept, typical in shown.items()
        for row, typicality in zip(*typical, strict=True)
    ]


@task
class ShowSegments(Task[Pictures]):
    """Thumbnails of each concept's most typical segments leave, where the site's policy allows it."""

    work: ClassVar[str] = "thumbnails"
    stands_alone: ClassVar[bool] = True
    curation: Curation

    def run(self, site: Site) -> Pictures:
        return Pictures(pictures=_pictures(site, self.curation))


class Kept(Value):
    pass


@task
class KeepGalleries(Task[Kept]):
    """Nothing leaves. The site writes its thumbnails into a page of its own."""

    work: ClassVar[str] = "concepts"
    stands_alone: ClassVar[bool] = True
    curation: Curation
    titles: list[str]

    def run(self, site: Site) -> Kept:
        from jinja2 import Template

        if site.gallery:
            pictures = sorted(_pictures(site, self.curation), key=lambda picture: -picture.typicality)
            rows = [
                (title, [base64.b64encode(picture.jpeg).decode() for picture in pictures if picture.concept == n])
                for n, title in enumerate(self.titles)
            ]
            write_private(site.gallery, Template(PAGE, autoescape=True).render(site=site.name, rows=rows))
            log.info("kept its galleries at the site", page=str(site.gallery))
        return Kept()


async def galleries(fed: Federation, curation: Curation, titles: list[str]) -> list[list[tuple[str, bytes]]]:
    """For each concept, sites and their JPEGs, the most typical first."""
    fed.announce("Collecting galleries")
    shown = await fed.collect("galleries", ShowSegments(curation=curation), wait_for="deadline")
    if private := (await fed.attendance("galleries")).rejected:
        keep = KeepGalleries(curation=curation, titles=titles)
        await fed.among(private).collect("galleries-at-home", keep, wait_for="deadline")
    pictures = sorted(((site, p) for site in shown for p in shown[site].pictures), key=lambda item: -item[1].typicality)
    return [[(site, p.jpeg) for site, p in pictures if p.concept == n][:PICTURES] for n in range(len(curation))]


class Planes(Value):
    """For each class, the plane in which its centroids spread most, scaled so that the map runs from -1 to 1."""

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

    def places(self, embeddings: np.ndarray, label: int) -> np.ndarray:
        return (embeddings - self.origins[label]) @ self.axes[label].T


@task
class MapSegments(Task[Tallies]):
    """For each class, the number of segments in each cell of a coarse grid leaves. No single embedding does."""

    work: ClassVar[str] = "concepts"
    recipe: Recipe
    planes: Planes

    def run(self, site: Site) -> Tallies:
        segments, found = collection_of(site, self.recipe), self.zero()
        for label, grid in enumerate(found.counts):
            places = self.planes.places(segments.embeddings[segments.classes == label], label)
            np.add.at(grid, tuple(((places + 1) / 2 * CELLS).astype(int).clip(0, CELLS - 1).T), 1)
        return found

    def zero(self) -> Tallies:
        return Tallies(counts=np.zeros((len(self.recipe.classes), CELLS, CELLS), np.int64))


class Atlas(Value):
    counts: Array  # (classes, x, y)
    places: Array  # (concepts, 2)


async def atlas(fed: Federation, recipe: Recipe, centres: Centres) -> Atlas:
    planes = await fed.compute("planes", Planes, lambda: Planes.through(centres, len(recipe.classes)))
    places = [planes.places(*pair) for pair in zip(centres.centroids, centres.classes, strict=True)]
    return Atlas(
        counts=(await fed.sum("map", MapSegments(recipe=recipe, planes=planes))).counts, places=np.array(places)
    )
