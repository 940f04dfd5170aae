"""Candidates for a shortcut: the look of a site that has more than its share of a class.

Each site compares itself with the totals of the check for site confounding, so the hub needs no site's own sums.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedcore.analyses.confounding.statistics import ClassShares, Looks
from fedcore.analyses.confounding.tasks import CaseMix, CaseMixTask
from fedcore.core.values import Value
from fedcore.data.looks import Look
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import task

MIN_ODDS_RATIO, MIN_Z = 2.0, 3.0  # by which a class is more common at the site than at the others
MIN_PATIENTS = 10  # on each side of a comparison of looks
MAX_AT_A_SITE = 2


class Nomination(Value):
    label: int = Field(ge=0)
    look: Look
    excess: float = Field(ge=0, le=1)  # the site's share of the class less the other sites', to one decimal
    is_controlled: bool  # was the look measured within classes? If not, it may be the class's own.


class Nominations(Value):
    found: list[Nomination] = Field(max_length=MAX_AT_A_SITE)


@task("NominateLooks")
class NominateLooks(CaseMixTask[Nominations]):
    """Up to two classes that are more common here than elsewhere leave, each with five numbers on the site's look."""

    work: ClassVar[str] = "shortcuts"
    allow_unmasked: ClassVar[bool] = True
    pooled: CaseMix

    def run(self, site: Site) -> Nominations:
        own, found = Looks.of(self.appearance(site)), []
        others = Looks(patients=self.pooled.looks.patients - own.patients, totals=self.pooled.looks.totals - own.totals)
        for label, excess in enriched(self.class_shares(site), self.pooled.classes)[:MAX_AT_A_SITE]:
            if compared := look_of(own, others, label):
                look, is_controlled = compared
                found.append(Nomination(label=label, look=look, excess=round(excess, 1), is_controlled=is_controlled))
        return Nominations(found=found)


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
