"""The search for shortcuts in a site's own report: all sites' figures, beside pictures that never leave the site."""

from collections.abc import Iterator
from itertools import compress
from typing import Self

from fedcore.analyses.edits import Cues
from fedcore.analyses.shortcuts.pictures import ShowFlips, ShowRegions
from fedcore.analyses.shortcuts.section import name_of
from fedcore.analyses.shortcuts.summary import of_cue, of_flips
from fedcore.analyses.shortcuts.workflow import Search
from fedcore.core.values import Value
from fedcore.data.regions import Region
from fedcore.models.classifier import Classifier
from fedcore.protocol.site import Site
from fedcore.spec.experiment import Spec


class CueScore(Value):
    id: str
    name: str
    label: str
    is_confirmed: bool
    is_shortcut: bool
    edited: float | None = None  # the share of the right answers that it turns, and that a sham does
    sham: float | None = None


class Shown(Value):
    """What a site needs to draw the candidates."""

    scores: list[CueScore]
    cues: Cues

    @classmethod
    def of(cls, search: Search, spec: Spec) -> Self:
        """The confirmed cues, and all regions, as a person may know one of them for an artefact."""
        shown = {name: one for name, one in search.by_id.items() if one.is_confirmed or isinstance(one.cue, Region)}
        scores = [
            CueScore(
                id=name,
                name=name_of({"id": name, **of_cue(one.cue)}),
                label=one.cue.label,
                is_confirmed=one.is_confirmed,
                is_shortcut=one.is_shortcut,
                **{key: of_flips(one.flips)[key] for key in ("edited", "sham") if one.flips},
            )
            for name, one in shown.items()
        ]
        return cls(scores=scores, cues=Cues.of([one.cue for one in shown.values()], spec))

    def pictures(self, site: Site, model: Classifier) -> Iterator[tuple[str, bytes, float | None]]:
        """Each region's gallery, and an image before and after each confirmed cue, with its class's probability."""
        names, cues = [one.id for one in self.scores], self.cues
        if cues.sampling:
            regions = {name: cue for name, cue in zip(names, cues.each, strict=True) if isinstance(cue, Region)}
            strips = ShowRegions(card=model.card, sampling=cues.sampling, regions=list(regions.values())).run(site)
            yield from ((name, strip.picture, None) for name, strip in zip(regions, strips.found, strict=True) if strip)
        is_confirmed = [one.is_confirmed for one in self.scores]
        confirmed = cues.model_copy(update={"each": list(compress(cues.each, is_confirmed))})
        pairs = ShowFlips(model=model, cues=confirmed).run(site).found
        for name, pair in zip(compress(names, is_confirmed), pairs, strict=True):
            yield from ((name, one.picture, one.probability) for one in pair or ())
