"""Counts the classes that are too small at a site in the pooled figures, without letting one be worked out.

A site's policy withholds a class that has too few patients in a split. Leaving those examples out would flatter a model
that misses a rare class. So they join a secure sum wherever the class has enough patients at all sites together. The
pooled figures less the sites' own would give them away, so some sites' figures are suppressed too.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.evaluation.tasks import Evaluate, Retest, withheld
from fedcore.core.errors import listing
from fedcore.core.values import Array, Value
from fedcore.data.manifest import Split
from fedcore.data.small_groups import patients_by_stratum
from fedcore.data.targets import BAR, SEVERAL, strata_of
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import MIN_SITES_FOR_SMALL_GROUPS, task

WITHHOLDS = "The policy of {sites} withholds classes with few patients"
TOO_FEW_SITES = WITHHOLDS + ", and only a secure sum of three sites or more, up to 256, can count them."
SITE_WAS_LOST = WITHHOLDS + ", and a site was missing from the secure sum that was to count them."
TOO_FEW_PATIENTS = "The sites' policies withhold examples of {classes}, whose patients are too few to hide in a sum."


class PatientCounts(Value):
    everyone: Annotated[Array, Bounds(low=0)]  # (strata,)
    withheld: Annotated[Array, Bounds(low=0)]


@task("CountPatients")
class CountPatients(Retest[PatientCounts]):
    """Each class's patients, and how many of them the policy withholds, leave only in a secure sum."""

    def reads_small_groups(self) -> bool:
        return True

    def run(self, site: Site) -> PatientCounts:
        card, splits, counts = self.test.model.card, self.test.splits, self.zero()
        small = withheld(site, splits, classes := card.classes)
        for totals, examples in [
            (counts.withheld, small),
            (counts.everyone, site.data.examples(*splits, classes=classes) + small),
        ]:
            patients = patients_by_stratum(examples, classes, card.task)
            totals[:] = [patients.get(stratum, 0) for stratum in self.strata]
        return counts

    def zero(self) -> PatientCounts:
        everyone, small = np.zeros((2, len(self.strata)), np.int64)
        return PatientCounts(everyone=everyone, withheld=small)

    @property
    def strata(self) -> list[str]:
        return strata_of(self.test.model.card.classes, self.test.model.card.task)


class Inclusion(NamedTuple):
    """Which withheld classes a pooled figure counts, and at what cost to the figures by site."""

    sites: list[str]  # that must all be in each sum, if there are `classes`
    classes: Sequence[str] = ()
    withholding: Sequence[str] = ()  # the sites that withhold some examples
    hidden: Sequence[str] = ()  # the sites whose own figures would give those away
    left_out: str | None = None  # why the pooled figures lack some examples, if they do

    def given_up(self) -> "Inclusion":
        """What is left if a site is missing from the secure sum: no withheld class counts."""
        return Inclusion(self.sites, (), self.withholding, (), SITE_WAS_LOST.format(sites=listing(self.withholding)))


NO_SMALL_CLASSES = Inclusion([])


def secure(fed: Federation) -> Federation | None:
    """A view whose sums are masked, or None if these sites cannot hide a small group among them."""
    if len(fed.sites) < MIN_SITES_FOR_SMALL_GROUPS or not fed.can_mask:
        return None
    return fed.under(fed.protection.model_copy(update={"masks_totals": True}))


async def include_small_classes(
    fed: Federation, key: str, census: Census, test: Evaluate, is_read_again: bool
) -> Inclusion:
    """Decides which withheld classes the pooled figures count, and which sites' own figures are then hidden.

    `is_read_again` says that another analysis gives figures on these examples, without the withheld ones. Hiding sites
    then protects nothing, so a class counts only if its withheld patients are enough by themselves.
    """
    if not (withholding := [site for site in fed.sites if census.sites[site].withholds_in(*test.splits)]):
        return Inclusion(fed.sites)
    none = Inclusion(fed.sites, withholding=withholding, left_out=TOO_FEW_SITES.format(sites=listing(withholding)))
    if not (masked := secure(fed)):
        return none
    is_usual = fed.protection.masks_totals  # a run that masks no totals must not wait for a secure sum's quorum
    counts = await masked.sum(key, count := CountPatients(test=test), "quorum" if is_usual else "those present")
    sites = (await masked.participation(key)).counted
    if not secure(fed.among(sites)) or not (is_usual or sites == fed.sites):
        return none.given_up()
    least, names = max(census.sites[site].least_group for site in withholding), np.array(count.strata)
    is_safe = (counts.withheld if is_read_again else counts.everyone) >= least
    is_counted, lost = (counts.withheld > 0) & is_safe, names[(counts.withheld > 0) & ~is_safe].tolist()
    lacking = dict(zip(names[is_counted].tolist(), least - counts.withheld[is_counted], strict=True))
    left_out = TOO_FEW_PATIENTS.format(classes=listing(name.replace(BAR, "not ") for name in lost)) if lost else None
    counted = list(lacking)
    if lacking and test.model.card.task in SEVERAL:  # its examples are in many strata, so all count or none
        counted, lacking = ([], {}) if lost else (test.model.card.classes, lacking)
    return Inclusion(sites, counted, withholding, _to_hide(census, sites, test.splits, lacking), left_out)


def _to_hide(census: Census, sites: list[str], splits: list[Split], lacking: dict[str, int]) -> list[str]:
    """The sites whose own figures are withheld too (complementary suppression).

    The pooled figures less the sites' leave each class's withheld patients, who are `lacking` so many to be enough. The
    smallest sites that have the class make up that number.
    """
    hidden: list[str] = []
    by_size = sorted(sites, key=lambda site: sum(map(census.sites[site].count, splits)))
    for name, patients in lacking.items():
        for site in sorted(by_size, key=lambda site: site not in hidden):
            held = census.sites[site]
            if patients > 0 and any(held.count_in(name, split) for split in splits):
                hidden += [site] * (site not in hidden)
                patients -= held.least_group  # it has at least as many, or it would withhold them too
    return sorted(hidden)
