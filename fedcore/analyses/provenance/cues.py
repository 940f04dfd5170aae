"""Traces the cues that the search for shortcuts has confirmed to the sites that taught the model to use them."""

from collections.abc import Iterator

import numpy as np

from fedcore.analyses.edits import Cues
from fedcore.analyses.provenance.rankings import AttributionTarget, Ranking, margin
from fedcore.analyses.provenance.site_scores import Attributor
from fedcore.analyses.provenance.tasks import Differentiate, Sample
from fedcore.analyses.shortcuts.intervention import SHAMS, trials
from fedcore.analyses.shortcuts.workflow import Search
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import task
from fedcore.spec.experiment import Spec


@task("DifferentiateCues")
class DifferentiateCues(Differentiate):
    """A gradient leaves for each cue: that of how much further it raises its class's margin than its shams do."""

    cues: Cues

    @property
    def scores(self) -> int:
        return len(self.cues.each)

    def samples(self, site: Site) -> Iterator[Sample | None]:
        for trial, editor in trials(site, self.model, self.cues, self.sample_size):
            if not trial:
                yield None
                continue
            weights = np.repeat([1, *[-1 / SHAMS] * SHAMS], images := len(trial.images))
            coefficients = np.outer(weights, margin(self.model.card, trial.label))
            yield AttributionTarget(np.concatenate(trial.versions(editor)), coefficients), images, images


async def trace_cues(fed: Federation, attributor: Attributor, search: Search, spec: Spec) -> dict[str, Ranking]:
    """Ranks the sites for the cues that make a finding, by their ids. Of those that are alike, only the first does."""
    firsts: dict[tuple[str, ...], str] = {}
    for name, one in search.by_id.items():
        if one.is_confirmed and (one.signs or one.sites):
            firsts.setdefault((one.cue.label, *one.sites), name)
    names, taught = list(firsts.values()), dict[str, Ranking]()
    for done, start in enumerate(starts := range(0, len(names), attributor.at_once)):
        fed.announce("Tracing shortcuts to sites", done, len(starts))
        some = names[start : start + attributor.at_once]
        asked = attributor.task(DifferentiateCues, cues=Cues.of([search.by_id[name].cue for name in some], spec))
        means = await attributor.means(fed, f"cues-{start}", dict.fromkeys(fed.sites, 1), asked)
        taught |= {name: attributor.ranked(own) for name, own in zip(some, means, strict=True) if own is not None}
    return taught
