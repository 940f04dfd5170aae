"""A site's *margins*, each one class's logit less another's, as moments by label, and the estimates made of them."""

from dataclasses import dataclass
from functools import cached_property
from math import log, sqrt
from typing import Annotated, NamedTuple, Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.protocol.sums import GROUPS, Bounds

MIN_PATIENTS = 10  # of a class at a site
MAX_STRANGENESS = 2  # below this, a site looks like the others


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
        """The margins of class `truth` over class `label`, among the patients who are labelled with each."""

        def group(own: int, other: int, sign: int) -> Group:
            size = int(self.patients[own])
            mean = self.sums[own, other] / max(1, size)
            return Group(size, sign * mean, max(1e-9, self.squares[own, other] / max(1, size) - mean**2))

        return Pair(group(truth, label, 1), group(label, truth, -1))

    def looks_like_the_others(self, but_for: int) -> bool:
        """Whether the site's images resemble the other sites', in all classes but one.

        Wrong labels make a class look different too, so the class under suspicion is left out.
        """
        sizes = np.delete(self.patients, but_for)
        return bool(sizes.any()) and np.average(np.delete(self.strangeness, but_for), weights=sizes) < MAX_STRANGENESS


class Group(NamedTuple):
    """The number, mean and variance of some patients' margins."""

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
        """The inverse-variance weighted mean."""
        values, variances = np.transpose(estimates)
        return cls(np.average(values, weights=1 / variances), 1 / (1 / variances).sum())

    def z_above(self, other: "Estimate") -> float:
        return (self.value - other.value) / sqrt(self.variance + other.variance)


@dataclass(frozen=True)
class Pair:
    """The margins of the true class over the suspected label, among the patients that have each as their label."""

    truth: Group
    label: Group

    @property
    def has_both(self) -> bool:
        return bool(self.truth.size and self.label.size)

    @cached_property
    def separation(self) -> Estimate:
        """Cohen's d."""
        truth, label = self.truth, self.label
        total, inverse = truth.variance + label.variance, np.array([1 / truth.size, 1 / label.size])
        d, shares = (truth.mean - label.mean) / sqrt(total / 2), np.array([truth.variance, label.variance]) / total
        return Estimate(d, (2 * shares + (d * shares) ** 2 / 2) @ inverse)

    @cached_property
    def spread(self) -> Estimate:
        """The log ratio of the standard deviations."""
        return Estimate(
            log(self.label.variance / self.truth.variance) / 2, (1 / self.truth.size + 1 / self.label.size) / 2
        )

    def mislabelled(self, share: float) -> "Pair":
        """The pair that would be seen if this share of the true class were given the other label."""
        moved, stayed = (self.truth._replace(size=part * self.truth.size) for part in (share, 1 - share))
        return Pair(stayed, Group.pooled([moved, self.label]))
