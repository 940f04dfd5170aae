"""The search for shortcuts at the hub: it gathers candidates, tests the most suspect, and fetches pictures."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from fedcore.analyses.base import RunContext
from fedcore.analyses.concepts.findings import Findings
from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.edits import Cues
from fedcore.analyses.patches import Sampling
from fedcore.analyses.shortcuts.candidate import Candidate
from fedcore.analyses.shortcuts.heatmap_share import HeatmapShare, MeasureHeatmapShare
from fedcore.analyses.shortcuts.intervention import CountFlips, Flips
from fedcore.analyses.shortcuts.looks import look_candidates
from fedcore.analyses.shortcuts.pictures import ShowFlips, ShowRegions
from fedcore.analyses.shortcuts.presence import OwnUpToMarks
from fedcore.analyses.shortcuts.regions import region_candidates
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier, Cue
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import MonitorSpec, Spec

T = TypeVar("T")
MAX_SITES_ASKED, MAX_SITES_SHOWN = 8, 2  # for pictures


class Search(Value):
    candidates: list[Candidate]  # by their rank
    has_sought_regions: bool
    untried: int  # looks beyond the Experiment's limit
    heatmap_share: HeatmapShare

    @property
    def by_id(self) -> dict[str, Candidate]:
        return {f"s{number}": one for number, one in enumerate(self.candidates, 1)}

    @property
    def tested(self) -> int:
        return sum(one.flips is not None for one in self.candidates)

    @property
    def has_pictures(self) -> bool:
        return any(one.pictures or one.gallery for one in self.candidates)


async def search(fed: Federation, context: RunContext) -> Search:
    model, spec, fed = context.model, context.spec, searchers(fed, context)
    assert spec.shortcuts
    limit, confounding = spec.shortcuts.max_candidates, context.get(Confounding)
    fed.announce("Looking for shortcuts")
    looks = await look_candidates(fed, model.card, confounding) if confounding else []
    regions = []
    if spec.shortcuts.regions:
        regions = await region_candidates(fed.within("regions"), model, context.get(Findings), spec)
        regions = await _with_galleries(fed, model, Sampling.of(spec), regions)

    fed.announce("Testing shortcuts")
    chosen = [*looks[:limit], *regions[:limit]]
    counted = await count_flips(fed, model, [one.cue for one in chosen], spec)
    tested = [
        one.model_copy(update={"flips": flips, "verdict": flips.verdict(len(chosen))})
        for one, flips in zip(chosen, counted, strict=True)
    ]
    confirmed = await _with_sites(fed, model, spec, [one for one in tested if one.is_confirmed])
    confirmed = await _with_pictures(fed, model, spec, confirmed)
    others = [*(one for one in tested if not one.is_confirmed), *regions[limit:]]

    measure = MeasureHeatmapShare(model=model, monitor=spec.monitor or MonitorSpec(), images=spec.shortcuts.test_images)
    share = await fed.sum("heatmaps", measure)
    return Search(
        candidates=sorted([*confirmed, *others], key=lambda one: one.rank),
        has_sought_regions=spec.seeks_regions,
        untried=len(looks[limit:]),
        heatmap_share=share,
    )


def searchers(fed: Federation, context: RunContext) -> Federation:
    """The sites that train or test, and whose policy allows the search."""
    census = context.census
    allowing = (site for site, own in census.sites.items() if not any(map(own.declines, ("shortcuts", "patches"))))
    return fed.among(set(allowing) & set(census.sites_with("train", "test")))


async def count_flips(fed: Federation, model: Classifier, cues: list[Cue], spec: Spec) -> list[Flips]:
    """A site that cannot test a cue is asked too, and adds nothing, so that the secure sum has all the run's sites."""
    assert spec.shortcuts
    task = CountFlips(model=model, cues=Cues.of(cues, spec), images=spec.shortcuts.test_images)
    return (await fed.sum("flips", task)).each if cues else []


async def _with_sites(fed: Federation, model: Classifier, spec: Spec, confirmed: list[Candidate]) -> list[Candidate]:
    marks = {at: one.cue for at, one in enumerate(confirmed) if one.is_local}
    if not marks:
        return confirmed
    task = OwnUpToMarks(card=model.card, sampling=Sampling.of(spec), regions=list(marks.values()))
    held = {site: dict(zip(marks, own.has, strict=False)) for site, own in (await fed.collect("holders", task)).items()}
    return [
        one.model_copy(update={"sites": sorted(site for site in held if held[site].get(at))}) if at in marks else one
        for at, one in enumerate(confirmed)
    ]


async def _with_pictures(fed: Federation, model: Classifier, spec: Spec, confirmed: list[Candidate]) -> list[Candidate]:
    if not confirmed:
        return []
    asked = list(dict.fromkeys([*(site for one in confirmed for site in one.sites[:1]), *fed.sites]))[:MAX_SITES_ASKED]
    task = ShowFlips(model=model, cues=Cues.of([one.cue for one in confirmed], spec))
    sent = {site: own.found for site, own in (await fed.among(asked).collect("pictures", task, "deadline")).items()}
    return [
        one.model_copy(update={"pictures": dict(_by_site(sent, at)[:MAX_SITES_SHOWN])})
        for at, one in enumerate(confirmed)
    ]


async def _with_galleries(
    fed: Federation, model: Classifier, sampling: Sampling, regions: list[Candidate]
) -> list[Candidate]:
    """Each region is shown by the sites that have most of it."""
    if not regions:
        return []
    task = ShowRegions(card=model.card, sampling=sampling, regions=[one.cue for one in regions])
    replies = await fed.among(fed.sites[:MAX_SITES_ASKED]).collect("galleries", task, "deadline")
    sent, shown = {site: own.found for site, own in replies.items()}, []
    for at, one in enumerate(regions):
        fullest = sorted(_by_site(sent, at), key=lambda pair: -pair[1].images)[:MAX_SITES_SHOWN]
        shown.append(one.model_copy(update={"gallery": {site: strip.picture for site, strip in fullest}}))
    return shown


def _by_site(sent: Mapping[str, Sequence[T | None]], at: int) -> list[tuple[str, T]]:
    """The sites' pictures of one cue. A reply may be too short."""
    return [(site, picture) for site in sorted(sent) for picture in sent[site][at : at + 1] if picture]
