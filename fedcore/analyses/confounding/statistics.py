"""The sums behind the check for site confounding (Zech et al. 2018), and the tests that are made of them.

Each statistic compares sites, and yet adds up over them, so the check needs no single site's reply. A "class" here is
one class against the rest, one of several labels, or a number's being above the middle of its range.
"""

import math
from typing import Annotated, Self

import numpy as np

from fedcore.analyses.evaluation.intervals import (
    Estimate,
    on_logit_scale,
    small_sample_factor,
    variance_by_patient,
    wilson,
)
from fedcore.core.values import Array, Value
from fedcore.problems.patients import Moments, by_patient, count_patients, moments_of_ratio
from fedcore.problems.ranking import auroc
from fedcore.protocol.sums import Bounds

ALPHA = 0.01  # of each of the two tests, over all classes or all statistics of appearance together
NOTABLE_BALANCED_ACCURACY = 0.6  # of knowing only the site
MIN_COMPARED = 50  # patients, below which sites that show no difference may still have a large one
Count = Annotated[Array, Bounds(low=0)]


class ClassShares(Value):
    """The classes among the examples that the site-only baseline learns from."""

    sites: Annotated[int, Bounds(0, 1)]  # that have any
    examples: Annotated[int, Bounds(low=0)]
    members: Count  # (classes,)
    holders: Count  # (classes,): the sites that have the class
    mixed: Count  # (classes,): the sites that have the class and something else too

    @classmethod
    def of(cls, is_positive: np.ndarray) -> Self:
        examples, members = len(is_positive), is_positive.sum(axis=0)
        holders = 1 * (members > 0)
        mixed = holders * (members < examples)
        return cls(sites=min(1, examples), examples=examples, members=members, holders=holders, mixed=mixed)

    @property
    def shares(self) -> np.ndarray:
        return self.members / max(1, self.examples)


class SiteOnly(Value):
    """How the test examples fare under a baseline that knows only their site, and that site's class shares."""

    examples: Annotated[int, Bounds(low=0)]
    right: Annotated[int, Bounds(low=0)]  # by naming the site's most common class
    patients: Count  # (classes, negatives and positives)
    called: Count  # of those, the ones at a site where the class is more common than at all sites together

    @classmethod
    def of(
        cls, own: np.ndarray, pooled: np.ndarray, is_positive: np.ndarray, patients: np.ndarray, has_one_class: bool
    ) -> Self:
        """One site's counts. `own` and `pooled` are the class shares at this site and at all sites together."""
        guess = np.arange(len(own)) == own.argmax() if has_one_class else own > 0.5
        sides = count_patients(np.stack([~is_positive, is_positive], axis=2), patients)
        right = (is_positive == guess).all(axis=1).sum()
        return cls(examples=len(is_positive), right=right, patients=sides, called=sides * (own > pooled)[:, None])

    def balanced_accuracy(self, label: int) -> Estimate | None:
        """The baseline's balanced accuracy, with Newcombe's (1998) interval for a difference of two proportions."""
        wrongly, rightly = map(wilson, self.called[label].tolist(), self.patients[label].tolist())
        if not (wrongly and rightly):
            return None
        value = (1 + rightly.value - wrongly.value) / 2
        below = math.hypot(rightly.value - rightly.low, wrongly.high - wrongly.value)
        above = math.hypot(rightly.high - rightly.value, wrongly.value - wrongly.low)
        return Estimate(value, value - below / 2, value + above / 2)

    def gives_away(self, label: int) -> bool:
        """Whether the baseline is notably better than chance, and significantly so by Fisher's exact test."""
        from scipy.stats import hypergeom

        if not (found := self.balanced_accuracy(label)) or found.value < NOTABLE_BALANCED_ACCURACY:
            return False
        patients, called = self.patients[label], self.called[label]
        tests = 1 if len(self.patients) == 2 else len(self.patients)
        return bool(hypergeom.sf(called[1] - 1, patients.sum(), called.sum(), patients[1]) < ALPHA / tests)


class WithinSite(Value):
    """The pairs of a positive and a negative test example from one site, and how many the model ranks rightly."""

    moments: Count  # (classes, the fields of Moments). Each pair is a trial of both its examples, and is worth 2 hits.
    patients: Count  # (classes, negatives and positives) that are in a pair

    @classmethod
    def of(cls, scores: np.ndarray, is_positive: np.ndarray, patients: np.ndarray) -> Self:
        hits, pairs = np.zeros((2, *scores.shape), np.int64)
        for label, (own, is_member) in enumerate(zip(scores.T, is_positive.T, strict=True)):
            for side, signed in ((is_member, own), (~is_member, -own)):
                others = np.sort(signed[~side])
                hits[side, label] = others.searchsorted(signed[side]) + others.searchsorted(signed[side], "right")
                pairs[side, label] = len(others)
        sides = np.stack([~is_positive, is_positive], axis=2) & (pairs > 0)[..., None]
        return cls(moments=moments_of_ratio(hits, pairs, patients), patients=count_patients(sides, patients))

    def auroc(self, label: int) -> Estimate | None:
        """The share of the pairs that are ranked rightly, with an interval by patient."""
        if not (moments := Moments(*self.moments[label].tolist())).trials:
            return None
        area, fewest = moments.hits / moments.trials / 2, int(self.patients[label].min())
        if fewest < 2:
            return Estimate(area, 0, 1)
        # Counting each pair twice quarters the variance of the ratio, and counting each hit twice restores it.
        return on_logit_scale(area, variance_by_patient(moments) * small_sample_factor(fewest), fewest)


class Looks(Value):
    """The summed appearance of the patients in each stratum. A stratum's examples all have the same label."""

    patients: Count  # (strata,)
    totals: Array  # (strata, statistics)

    @classmethod
    def of(cls, by_stratum: list[np.ndarray]) -> Self:
        """One site's sums, from an array (patients, statistics) for each stratum."""
        totals = np.stack([rows.sum(axis=0) for rows in by_stratum])
        return cls(patients=np.array([len(rows) for rows in by_stratum]), totals=totals)

    @property
    def means(self) -> np.ndarray:
        return self.totals / self.patients.clip(min=1)[:, None]


class Contrast(Value):
    """Pearson's χ² test of whether, within a stratum, some sites have more patients above its mean than others.

    It is Mood's median test at the mean, so no outlier counts for more than one patient.
    """

    sites: Count  # (strata,)
    patients: Count
    patients_squared: Count
    above: Count  # (strata, statistics)
    above_squared: Count  # each site's square, over its patients

    @classmethod
    def of(cls, by_stratum: list[np.ndarray], means: np.ndarray) -> Self:
        patients = np.array([len(rows) for rows in by_stratum])
        above = np.stack([(rows > mean).sum(axis=0) for rows, mean in zip(by_stratum, means, strict=True)])
        squares = above**2 / patients.clip(min=1)[:, None]
        return cls(
            sites=1 * (patients > 0),
            patients=patients,
            patients_squared=patients**2,
            above=above,
            above_squared=squares,
        )

    @property
    def compared(self) -> int:
        """The test's effective number of patients. It is 0 if each stratum lies at one site."""
        return math.floor((self.patients - self.patients_squared / self.patients.clip(min=1)).sum())

    def without(self, strata: list[int]) -> Self:
        return type(self)(**{name: np.delete(sums, strata, axis=0) for name, sums in self})

    def differences(self) -> list[int]:
        """The statistics in which the sites differ significantly, the clearest first."""
        from scipy.special import chdtrc

        shares = self.above / (patients := self.patients.clip(min=1)[:, None])
        varies = (shares > 0) & (shares < 1)
        between = np.where(varies, self.above_squared - self.above * shares, 0) * (patients - 1) / patients
        statistics = (between / np.where(varies, shares * (1 - shares), 1)).sum(axis=0).clip(min=0)
        freedoms = (varies * (self.sites[:, None] - 1)).sum(axis=0)
        is_significant = (freedoms > 0) & (chdtrc(freedoms.clip(min=1), statistics) < ALPHA / len(statistics))
        return [index for index in (-statistics).argsort(kind="stable").tolist() if is_significant[index]]


def patient_means(values: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Each patient's mean, from (examples, statistics)."""
    return by_patient(values, patients) / by_patient(np.ones((len(values), 1), bool), patients)


def site_only_auroc(shares: np.ndarray, tested: np.ndarray) -> float | None:
    """The AUROC of scoring an example by its site's share of a class. `tested` is (sites, negatives and positives)."""
    distinct, places = np.unique(shares, return_inverse=True)
    np.add.at(counts := np.zeros((len(distinct), 2), np.int64), places, tested)
    return auroc(counts)
