"""Tests whether a site gives one class another's label, in a way that its camera and its case mix cannot explain.

If a site labels some glaucomas "normal", its normals become a mixture. Their mean margin moves towards glaucoma's,
and their margins spread out.

Where a site's images look like the others', that move is evidence enough. Elsewhere a camera can move margins too, so
only the separation of the two classes *within* the site is compared. Harder cases lower that as well, but they spread
neither class, so there the spread is required too.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import combinations, permutations
from math import erf, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fedcore.analyses.label_errors.margins import Estimate, Group, Margins, Pair
from fedcore.core.values import Value

LEVEL = 0.02  # for a whole run. Margins are only roughly normal, so this leaves room below one run in twenty.
MIN_AUROC = 0.85  # at the other sites. Classes that overlap more cannot be told from mislabelled ones.
MIN_SHARE = 0.12  # of a label that seems wrong. In large sites, even small differences of case mix are significant.
SPREAD_Z = 2
REFERENCE_ERROR, POWER_Z = 0.4, 0.84  # a pair has power if so large a share of wrong labels is found 4 times in 5


class Evidence(NamedTuple):
    """The z-scores and the size of a suspected mislabelling."""

    z: float
    share: float  # of the label, that seems to be of the true class
    spread_z: float = np.inf

    def is_enough(self, critical: float, allowance: float = 0) -> bool:
        return self.share >= MIN_SHARE and self.z > critical + allowance and self.spread_z > SPREAD_Z + allowance


def evidence_of(own: Pair, others: list[Pair], looks_alike: bool, ease: float) -> Evidence | None:
    """The evidence that a site mislabels a pair of classes, or None if there is too little to compare.

    `others` are the same pair at the sites that have both classes. `ease` is the share of their separation that is
    expected of this site: see `_ease`.
    """
    if not (others and own.label.size and (looks_alike or own.has_both)):
        return None
    usual = Estimate.combined([one.separation for one in others])
    if _auroc(usual.value) < MIN_AUROC:
        return None
    if looks_alike:
        truth, label = Group.pooled([one.truth for one in others]), Group.pooled([one.label for one in others])
        variance = max(own.label.variance, label.variance) / own.label.size + label.variance / label.size
        return Evidence(
            (shift := own.label.mean - label.mean) / sqrt(variance), shift / max(1e-9, truth.mean - label.mean)
        )
    usual = usual._replace(value=ease * usual.value)
    share = 1 - (_auroc(own.separation.value) - 0.5) / (_auroc(usual.value) - 0.5)
    spread_z = own.spread.z_above(Estimate.combined([one.spread for one in others]))
    is_swapped = own.separation.z_above(Estimate(0, 0)) < -3  # no case mix reverses two classes
    return Evidence(usual.z_above(own.separation), share, np.inf if is_swapped else spread_z)


def _auroc(separation: float) -> float:
    """The AUROC of two normal distributions whose Cohen's d is `separation`."""
    return (1 + erf(separation / 2)) / 2


class Suspect(Value):
    """A site that seems to give one class's examples another's label."""

    site: str
    truth: int  # the class that its examples seem to have
    label: int  # the label that it gives them
    share: float  # of those with that label
    p: float  # corrected for all of the run's tests
    looks_alike: bool


class Power(Value):
    pairs: int  # ordered pairs of a class that the site has enough patients of, and any other class
    with_power: int  # those in which mislabelling would probably be found


class Comparison(Value):
    suspects: list[Suspect]  # the lowest p first
    power: dict[str, Power]  # by site


class _Test(NamedTuple):
    site: str
    truth: int
    label: int
    looks_alike: bool
    found: Evidence | None
    if_mislabelled: Evidence | None


def compare_sites(by_site: Mapping[str, Margins]) -> Comparison:
    """Tests each site against the others for each pair of classes, with Bonferroni's correction."""
    tests, normal = list(_tests(by_site)), NormalDist()
    count = max(1, sum(test.found is not None for test in tests))
    critical, suspects = -normal.inv_cdf(LEVEL / count), dict[tuple[str, int], Suspect]()
    with_power = dict.fromkeys(by_site, 0)
    for site, truth, label, looks_alike, found, if_mislabelled in sorted(
        tests, key=lambda test: -test.found.z if test.found else 0
    ):
        if found and found.is_enough(critical):
            about = {"share": min(1, found.share), "p": count * normal.cdf(-found.z), "looks_alike": looks_alike}
            suspects.setdefault((site, label), Suspect(site=site, truth=truth, label=label, **about))
        with_power[site] += bool(if_mislabelled and if_mislabelled.is_enough(critical, POWER_Z))
    power = {
        site: Power(pairs=np.count_nonzero(own.patients) * (len(own.patients) - 1), with_power=with_power[site])
        for site, own in by_site.items()
    }
    return Comparison(suspects=list(suspects.values()), power=power)


def _tests(by_site: Mapping[str, Margins]) -> Iterator[_Test]:
    holders = {site: own for site, own in by_site.items() if own.patients.any()}
    held = np.flatnonzero(sum(own.patients for own in holders.values())).tolist()
    alike = {(site, label): own.looks_like_the_others(label) for site, own in holders.items() for label in held}
    ease = _ease(holders, held)
    for truth, label in permutations(held, 2):
        pairs = {site: own.pair(truth, label) for site, own in holders.items() if own.patients[[truth, label]].any()}
        complete = {site: pair for site, pair in pairs.items() if pair.has_both}
        for site, own in pairs.items():
            others = {other: pair for other, pair in complete.items() if other != site}
            peers = [pair for other, pair in others.items() if alike[site, label] and alike[other, label]]
            test = partial(
                evidence_of, others=peers or [*others.values()], looks_alike=bool(peers), ease=ease[site, label]
            )
            if_mislabelled = test(own.mislabelled(REFERENCE_ERROR)) if own.truth.size else None
            yield _Test(site, truth, label, bool(peers), test(own), if_mislabelled)


def _ease(by_site: Mapping[str, Margins], held: list[int]) -> dict[tuple[str, int], float]:
    """For each site and label, how well the site separates the *other* classes, relative to the other sites.

    A clinic that gets the hard cases separates many classes poorly, so no more is expected of it for this label.
    """
    ratios: dict[str, dict[tuple[int, int], float]] = {site: {} for site in by_site}
    for classes in combinations(held, 2):
        found = {site: own.pair(*classes).separation for site, own in by_site.items() if own.patients[[*classes]].all()}
        for site, own in found.items() if len(found) > 1 else ():
            usual = Estimate.combined([theirs for other, theirs in found.items() if other != site])
            ratios[site][classes] = own.value / max(0.1, usual.value)

    def without(site: str, label: int) -> float:
        rest = [ratio for classes, ratio in ratios[site].items() if label not in classes]
        return float(np.clip(np.median(rest or 1), 0.1, 1))

    return {(site, label): without(site, label) for site in by_site for label in held}
