"""Concept galleries: thumbnails from the sites that allow them to leave, and a local page at those that do not."""

import base64
from typing import ClassVar

import numpy as np
import structlog
from pydantic import FiniteFloat

from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.analyses.concepts.segmentation.masks import thumbnail
from fedcore.analyses.concepts.tcav.examples import Curation
from fedcore.core.files import write_private
from fedcore.core.values import Jpeg, Nothing, Value
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Task, task

PICTURES = 10  # of each concept

log = structlog.get_logger()


class Picture(Value):
    concept: int
    typicality: FiniteFloat
    jpeg: Jpeg


class Pictures(Value):
    pictures: list[Picture]


def _pictures(site: Site, curation: Curation) -> list[Picture]:
    """Thumbnails of the discovered and prompted concepts. Folders of examples need none, as the user knows them."""
    segments = collection_of(site, curation.recipe)
    shown = dict(enumerate(segments.typical(curation.centres, PICTURES)))
    for concept, own in enumerate(curation.recipe.spec.own or (), len(shown)):
        if own.prompt:
            rows, typicality = curation.examples(site).candidates[concept]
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


def _page(site: str, rows: list[tuple[str, list[str]]]) -> str:
    from jinja2 import ChoiceLoader, Environment, PackageLoader

    loader = ChoiceLoader([PackageLoader("fedcore.analyses", "concepts"), PackageLoader("fedcore.report")])
    return Environment(loader=loader, autoescape=True).get_template("galleries.html.jinja").render(site=site, rows=rows)


@task("ShowSegments")
class ShowSegments(Task[Pictures]):
    """Thumbnails of each concept's most typical segments leave the site, if its policy allows that."""

    work: ClassVar[str] = "thumbnails"
    allow_unmasked: ClassVar[bool] = True
    curation: Curation

    def run(self, site: Site) -> Pictures:
        return Pictures(pictures=_pictures(site, self.curation))


@task("KeepGalleries")
class KeepGalleries(Task[Nothing]):
    """Writes the thumbnails into a page on the site's own disk. Nothing leaves the site."""

    work: ClassVar[str] = "concepts"
    allow_unmasked: ClassVar[bool] = True
    curation: Curation
    titles: list[str]

    def run(self, site: Site) -> Nothing:
        if site.gallery:
            pictures = sorted(_pictures(site, self.curation), key=lambda picture: -picture.typicality)
            rows = [
                (title, [base64.b64encode(picture.jpeg).decode() for picture in pictures if picture.concept == n])
                for n, title in enumerate(self.titles)
            ]
            write_private(site.gallery, _page(site.name, rows))
            log.info("kept its galleries at the site", page=str(site.gallery))
        return Nothing()


async def galleries(fed: Federation, curation: Curation, titles: list[str]) -> list[list[tuple[str, bytes]]]:
    """For each concept, pairs of a site and a JPEG, the most typical first."""
    fed.announce("Collecting galleries")
    shown = await fed.collect("galleries", ShowSegments(curation=curation), wait_for="deadline")
    if private := (await fed.participation("galleries")).rejected:
        keep = KeepGalleries(curation=curation, titles=titles)
        await fed.among(private).collect("galleries-at-home", keep, wait_for="deadline")
    pictures = sorted(((site, p) for site in shown for p in shown[site].pictures), key=lambda item: -item[1].typicality)
    return [[(site, p.jpeg) for site, p in pictures if p.concept == n][:PICTURES] for n in range(len(curation))]
