"""Candidates for a shortcut that lie in the whole image: the look of a site's camera, or of one class at a site.

Each site compares itself with the totals of the check for site confounding, so the hub needs no site's own sums.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedcore.analyses.confounding.statistics import ClassShares, Looks
from fedcore.analyses.confounding.tasks import CaseMix, CaseMixTask
from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.shortcuts.candidate import Candidate
from fedcore.analyses.shortcuts.class_looks import GapSums, gaps_at_a_site, odd_looks
from fedcore.core.values import Value
from fedcore.data.looks import Look, SiteLook
from fedcore.models.classifier import ModelConfig
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import task

MIN_ODDS_RATIO, MIN_Z = 2.0, 3.0  # by which a class is more common at the site than at the others
MIN_PATIENTS = 10  # on each side of a comparison of looks
MAX_OF_A_KIND = 2  # at a site


class Nomination(Value):
    label: int = Field(ge=0)
    look: Look
    is_controlled: bool  # was the class's own look taken out? If not, this may be it.
    excess: float | None = Field(None, ge=0, le=1)  # for a camera: the site's share of the class less the others'

    def is_like(self, other: "Nomination") -> bool:
        own, others = ((one.label, one.is_controlled, one.excess is None) for one in (self, other))
        return own == others and self.look.is_like(other.look)


class Nominations(Value):
    found: list[Nomination] = Field(max_length=2 * MAX_OF_A_KIND)


@task("SumGaps")
class SumGaps(CaseMixTask[GapSums]):
    """For each class, five numbers leave on how its mean look differs from that of the site's other classes."""

    work: ClassVar[str] = "shortcuts"
    pooled: Looks

    def run(self, site: Site) -> GapSums:
        classes = len(self.card.classes)
        return GapSums.of(gaps_at_a_site(self.appearance(site), self.pooled, classes), classes)

    def zero(self) -> GapSums:
        return GapSums.of({}, len(self.card.classes))


@task("NominateLooks")
class NominateLooks(CaseMixTask[Nominations]):
    """Up to four classes leave that are more common or look different here, each with five numbers on the look."""

    work: ClassVar[str] = "shortcuts"
    allow_unmasked: ClassVar[bool] = True
    pooled: CaseMix
    gaps: GapSums
    cameras_may_differ: bool

    def run(self, site: Site) -> Nominations:
        own, found = Looks.of(by_stratum := self.appearance(site)), []
        others = Looks(patients=self.pooled.looks.patients - own.patients, totals=self.pooled.looks.totals - own.totals)
        commoner = enriched(self.class_shares(site), self.pooled.classes) if self.cameras_may_differ else []
        for label, excess in commoner[:MAX_OF_A_KIND]:
            if compared := look_of(own, others, label):
                look, is_controlled = compared
                found.append(Nomination(label=label, look=look, excess=round(excess, 1), is_controlled=is_controlled))
        odd = odd_looks(gaps_at_a_site(by_stratum, self.pooled.looks, len(self.card.classes)), self.gaps)
        of_classes = [Nomination(label=label, look=look, is_controlled=is_shared) for label, look, is_shared in odd]
        return Nominations(found=found + sorted(of_classes, key=lambda one: -one.look.size)[:MAX_OF_A_KIND])


async def look_candidates(fed: Federation, card: ModelConfig, confounding: Confounding) -> list[Candidate]:
    """Cameras come first, by how much more of their class they see, and then the classes' looks, by their size."""
    fed = fed.among(set(fed.sites) & set(confounding.sites))
    gaps = await fed.sum("gaps", SumGaps(card=card, described=confounding.described, pooled=confounding.mix.looks))
    nominate = NominateLooks(
        card=card,
        described=confounding.described,
        pooled=confounding.mix,
        gaps=gaps,
        cameras_may_differ=confounding.looks != "alike",
    )
    replies = await fed.among((await fed.participation("gaps")).counted).collect("looks", nominate)
    nominated = [
        (site, one) for site in sorted(replies) for one in replies[site].found if one.label < len(card.classes)
    ]
    return merged(sorted(nominated, key=lambda pair: (-(pair[1].excess or 0), -pair[1].look.size)), card.classes)


def merged(nominated: list[tuple[str, Nomination]], classes: list[str]) -> list[Candidate]:
    """One candidate for each look, with all the sites that have offered it for the same class."""
    groups: list[dict[str, Nomination]] = []
    for site, one in nominated:
        if group := next((group for group in groups if one.is_like(next(iter(group.values())))), None):
            group[site] = one
        else:
            groups.append({site: one})

    def candidate(group: dict[str, Nomination]) -> Candidate:
        first, sites, look = next(iter(group.values())), sorted(group), Look.mean([one.look for one in group.values()])
        cue = SiteLook(sites=sites, label=classes[first.label], look=look, is_of_class=first.excess is None)
        return Candidate(cue=cue, signs=["appearance"] if first.is_controlled else [], sites=sites)

    return list(map(candidate, groups))


def enriched(own: ClassShares, pooled: ClassShares) -> list[tuple[int, float]]:
    """The classes that are clearly more common at a site than at the others, each with the difference in its share."""
    if not (own.examples and (rest := pooled.examples - own.examples) > 0):
        return []
    here, elsewhere, together = own.shares, (pooled.members - own.members) / rest, pooled.shares
    is_notable = here * (1 - elsewhere) >= MIN_ODDS_RATIO * elsewhere * (1 - here)
    is_clear = here - elsewhere > MIN_Z * np.sqrt(together * (1 - together) * (1 / own.examples + 1 / rest))
    found = [(label, float(here[label] - elsewhere[label])) for label in np.flatnonzero(is_notable & is_clear).tolist()]
    return sorted(found, key=lambda one: -one[1])


def look_of(own: Looks, others: Looks, label: int) -> tuple[Look, bool] | None:
    """How a site's images differ from the others' in one class, or else in the classes that they share, or else in all.

    Beside it is whether the classes were held equal. It is None if the patients are too few even for the last.
    """
    shared = own.patients * others.patients / (own.patients + others.patients).clip(min=1)
    for weights in (shared * (np.arange(len(shared)) == label), shared):
        if 2 * weights.sum() >= MIN_PATIENTS:
            return Look.between(*(np.average(side.means, axis=0, weights=weights) for side in (own, others))), True
    if min(own.patients.sum(), others.patients.sum()) < MIN_PATIENTS:
        return None
    return Look.between(*(side.totals.sum(axis=0) / side.patients.sum() for side in (own, others))), False
