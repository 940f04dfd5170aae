"""Overlays in a segmenter's report: each site's worst, middle and best test example, if it allows thumbnails."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.evaluation.tasks import Evaluate
from fedcore.core.values import Jpeg, Json, Value
from fedcore.data.manifest import Example
from fedcore.data.readers.images import jpeg
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Task, task
from fedcore.report.overlay import overlay
from fedcore.report.section import OVERLAYS, PRIVATE, ReportSection

RANKS, MAX_SITES, SIDE = ("worst", "middle", "best"), 8, 240


class Overlay(Value):
    rank: str = Field(pattern="^(worst|middle|best)$")
    dice: float = Field(ge=0, le=1)
    picture: Jpeg


class SiteOverlays(Value):
    each: list[Overlay] = Field(max_length=len(RANKS))


class Overlays(Value):
    by_site: dict[str, list[Overlay]] = Field(default_factory=dict)

    def files(self) -> Iterator[tuple[str, str, Overlay]]:
        """Each overlay, after its path in the run folder and its site."""
        for number, (site, own) in enumerate(self.by_site.items()):
            yield from ((f"{PRIVATE}/{OVERLAYS}/{number}-{place}.jpg", site, one) for place, one in enumerate(own))

    def as_written(self) -> list[Json]:
        return [{"site": site, "rank": one.rank, "dice": one.dice, "file": file} for file, site, one in self.files()]


@task("ShowMasks")
class ShowMasks(Task[SiteOverlays]):
    """Thumbnails of three test examples with their masks and Dice leave, where the site's policy allows it."""

    work: ClassVar[str] = "thumbnails"
    allow_unmasked: ClassVar[bool] = True
    model: Classifier

    def run(self, site: Site) -> SiteOverlays:
        return SiteOverlays(each=[one for _, one in overlays_at(site, self.model)])


def overlays_at(site: Site, model: Classifier) -> Iterator[tuple[Example, Overlay]]:
    """The site's worst, middle and best test example by Dice, each with its overlay."""
    from fedcore.models.networks import network_of
    from fedcore.models.segmenting import mask_of

    examples, cases = Evaluate(model=model, splits=["test"]).cases(site)
    (dice, has_dice), card, network = cases.ratios(None)["dice"], model.card, network_of(model)
    rows, data = np.flatnonzero(has_dice)[dice[has_dice].argsort(kind="stable")], site.data.scaled(card.imaging.scale)
    for row, rank in dict(zip(rows[[0, len(rows) // 2, -1]], RANKS, strict=True) if len(rows) else ()).items():
        content = data.content(example := examples[row])
        picture = overlay(content, mask_of(network, content), data.outline(example, card.classes), SIDE)
        yield example, Overlay(rank=rank, dice=dice[row], picture=jpeg(picture))


SECTION = ReportSection(
    "analyses/evaluation/overlays.html.jinja",
    position=33,
    variables=lambda run, pictures: {"overlays": pictures.with_urls(run.get("overlays", []))},
    links=lambda run: {"overlays": "Masks"} if run.get("overlays") else {},
)


class OverlaysAnalysis(Analysis):
    run_stage = "evaluation"
    report_sections = (SECTION,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return context.model.card.segments

    async def run_in_context(self, fed: Federation, context: RunContext) -> Overlays:
        if not (sites := context.census.sites_with("test")[:MAX_SITES]):
            return Overlays()
        fed.announce("Collecting overlays")
        sent = await fed.among(sites).collect("overlays", ShowMasks(model=context.model), "deadline")
        return Overlays(by_site={site: own.each for site, own in sent.items()})
