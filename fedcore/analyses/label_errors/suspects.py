"""Tests whether a site gives one class another's label, in a way that its camera and its case mix cannot explain.

The tests read the *margin*, one class's logit less another's. If a site labels some glaucomas "normal", its normals
become a mixture. Their mean margin moves towards glaucoma's, and their margins spread out.

Where a site's images look like the others', that move is evidence enough. Elsewhere a camera can move margins too, so
only the separation of the two classes *within* the site is compared. Harder cases lower that as well, but they spread
neither class, so there the spread is required too.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import combinations, permutations
from math import erf, log, sqrt
from statistics import NormalDist
from typing import Annotated, NamedTuple, Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.protocol.sums import GROUPS, Bounds

LEVEL = 0.02  # for a whole run. Margins are only roughly normal, so this leaves room below one run in twenty.
MIN_PATIENTS = 10  # of a class at a site
MAX_STRANGENESS = 2  # of a site that looks like the others
MIN_AUROC = 0.85  # at the other sites. Classes that overlap more cannot be told from mislabelled ones.
MIN_SHARE = 0.12  # of a label that seems wrong. In large sites, even small differences of case mix are significant.
SPREAD_Z = 2
REFERENCE_ERROR, POWER_Z = 0.4, 0.84  # a pair has power if so large a share of wrong labels is found 4 times in 5


class Margins(Value):
    """The moments of each label's margins over each class, on one example for each patient."""

    patients: Annotated[Array, GROUPS]  # (labels,)
    sums: Array  # (labels, classes)
    squares: Annotated[Array, Bounds(low=0)]
    strangeness: Annotated[Array, Bounds(low=0)]  # (labels,): see `LeftOut.strangeness`

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, patients: np.ndarray, strangeness: np.ndarray) -> Self:
        firsts = np.unique(np.stack([patients, labels], axis=1), axis=0, return_index=True)[1]
        has_label = labels[firsts, None] == np.arange(logits.shape[1])
        has_label &= has_label.sum(axis=0) >= MIN_PATIENTS
        margins = logits[firsts, labels[firsts], None] - logits[firsts]
        sizes, sums, squares = has_label.sum(axis=0), has_label.T @ margins, has_label.T @ margins**2
        return cls(patients=sizes, sums=sums, squares=squares, strangeness=strangeness * (sizes > 0))

    def pair(self, truth: int, label: int) -> "Pair":
        def group(own: int, other: int, sign: int) -> Group:
            size = int(self.patients[own])
            mean = self.sums[own, other] / max(1, size)
            return Group(size, sign * mean, max(1e-9, self.squares[own, other] / max(1, size) - mean**2))

        return Pair(group(truth, label, 1), group(label, truth, -1))

    def looks_like_the_others(self, but_for: int) -> bool:
        """Wrong labels make a class look different too, so the one under suspicion has no say."""
        sizes = np.delete(self.patients, but_for)
        return bool(sizes.any()) and np.average(np.delete(self.strangeness, but_for), weights=sizes) < MAX_STRANGENESS


class Group(NamedTuple):
    size: float
    mean: float
    variance: float

    @classmethod
    def pooled(cls, groups: "list[Group]") -> Self:
        sizes, means, variances = np.transpose(groups)
        mean = np.average(means, weights=sizes)
        return cls(sizes.sum(), mean, np.average(variances + (means - mean) ** 2, weights=sizes))


class Estimate(NamedTuple):
    value: float
    variance: float

    @classmethod
    def combined(cls, estimates: "list[Estimate]") -> Self:
        values, variances = np.transpose(estimates)
        return cls(np.average(values, weights=1 / variances), 1 / (1 / variances).sum())

    def z_above(self, other: "Estimate") -> float:
        return (self.value - other.value) / sqrt(self.variance + other.variance)


class Pair(NamedTuple):
    """The margins of the true class over the suspected label, among the patients that have each as their label."""

    truth: Group
    label: Group

    @property
    def has_both(self) -> bool:
        return bool(self.truth.size and self.label.size)

    @property
    def separation(self) -> Estimate:
        """Cohen's d."""
        truth, label = self
        total, inverse = truth.variance + label.variance, np.array([1 / truth.size, 1 / label.size])
        d, shares = (truth.mean - label.mean) / sqrt(total / 2), np.array([truth.variance, label.variance]) / total
        return Estimate(d, (2 * shares + (d * shares) ** 2 / 2) @ inverse)

    @property
    def spread(self) -> Estimate:
        """The log ratio of the standard deviations."""
        return Estimate(
            log(self.label.variance / self.truth.variance) / 2, (1 / self.truth.size + 1 / self.label.size) / 2
        )

    def mislabelled(self, share: float) -> "Pair":
        moved, stayed = (self.truth._replace(size=part * self.truth.size) for part in (share, 1 - share))
        return Pair(stayed, Group.pooled([moved, self.label]))


class Evidence(NamedTuple):
    z: float
    share: float  # of the label, that seems to be of the true class
    spread_z: float = np.inf

    def is_enough(self, critical: float, allowance: float = 0) -> bool:
        return self.share >= MIN_SHARE and self.z > critical + allowance and self.spread_z > SPREAD_Z + allowance


def evidence_of(own: Pair, others: list[Pair], looks_alike: bool, ease: float) -> Evidence | None:
    """None if there is too little to compare. `others` are the sites that have both classes, and `ease` is `_ease`."""
    if not (others and own.label.size and (looks_alike or own.has_both)):
        return None
    usual = Estimate.combined([one.separation for one in others])
    if _auroc(usual.value) < MIN_AUROC:
        return None
    if looks_alike:
        truth, label = (Group.pooled(list(groups)) for groups in zip(*others, strict=True))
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
    pairs: int  # of a class that the site has enough of, and another
    with_power: int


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
    held = np.flatnonzero(sum(own.patients for own in by_site.values())).tolist()
    alike = {(site, label): own.looks_like_the_others(label) for site, own in by_site.items() for label in held}
    ease = {site: _ease(site, by_site, held) for site in by_site}
    for truth, label in permutations(held, 2):
        pairs = {site: own.pair(truth, label) for site, own in by_site.items()}
        for site, own in pairs.items():
            others = {other: pair for other, pair in pairs.items() if other != site and pair.has_both}
            peers = [pair for other, pair in others.items() if alike[site, label] and alike[other, label]]
            test = partial(
                evidence_of, others=peers or list(others.values()), looks_alike=bool(peers), ease=ease[site][label]
            )
            if_mislabelled = test(own.mislabelled(REFERENCE_ERROR)) if own.truth.size else None
            yield _Test(site, truth, label, bool(peers), test(own), if_mislabelled)


def _ease(site: str, by_site: Mapping[str, Margins], held: list[int]) -> dict[int, float]:
    """For each label, how well the site separates the *other* classes, as a share of the other sites' separation.

    A clinic that gets the hard cases separates many classes poorly, and no more is expected of it for this label.
    """
    ratios = {}
    for classes in combinations(held, 2):
        own, others = (
            by_site[site].pair(*classes),
            (one.pair(*classes) for name, one in by_site.items() if name != site),
        )
        if own.has_both and (usual := [pair.separation for pair in others if pair.has_both]):
            ratios[classes] = own.separation.value / max(0.1, Estimate.combined(usual).value)
    without = {label: [ratio for classes, ratio in ratios.items() if label not in classes] for label in held}
    return {label: float(np.clip(np.median(own or 1), 0.1, 1)) for label, own in without.items()}
