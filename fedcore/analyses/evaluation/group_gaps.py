"""Tests whether the model does worse in a group of patients than in the column's other groups.

A proportion gets Fisher's exact test at the effective sample sizes, so that a patient's examples do not count as
independent. The logarithm of a mean absolute error, and Dice, get Welch's test with variances by patient. Bonferroni's
correction over all groups and figures keeps the chance of any false alarm in a report below `ALPHA`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fedcore.analyses.evaluation.groups import ByGroup, figures_of
from fedcore.analyses.evaluation.intervals import effective_trials, variance_by_patient
from fedcore.problems.patients import Moments

ALPHA = 0.05
NOTABLE = 0.05  # a smaller gap is not worth a finding, however sure it is
NOTABLE_RATIO = 1.1  # the same for two mean errors
TESTED = ("accuracy", "sensitivity", "specificity", "mae", "dice")


class Gap(NamedTuple):
    column: str
    group: str
    figure: str
    own: float
    others: float
    p: float

    @property
    def is_notable(self) -> bool:
        return self.own >= NOTABLE_RATIO * self.others if self.figure == "mae" else self.others - self.own >= NOTABLE


def gaps(by_group: ByGroup, task: str = "multiclass") -> list[Gap]:
    """The gaps that are both significant and notable, with corrected p-values."""
    tested = [gap for column, groups in by_group.items() for gap in _compared(column, groups, task)]
    corrected = (gap._replace(p=gap.p * len(tested)) for gap in tested)
    return [gap for gap in corrected if gap.p < ALPHA and gap.is_notable]


def _compared(column: str, groups: dict[str, list[Moments]], task: str) -> Iterator[Gap]:
    """Tests each group of a column against the others.

    Accuracy also depends on a group's mix of classes, so sensitivity and specificity replace it where they exist.
    """
    for group, figures in groups.items():
        pairs = {}
        for index, name in enumerate(figures_of(task)):
            others = [moments[index] for other, moments in groups.items() if other != group and moments[index].trials]
            if name in TESTED and figures[index].trials and others:
                pairs[name] = figures[index], Moments(*map(sum, zip(*others, strict=True)))
        for name, (own, rest) in pairs.items():
            if name != "accuracy" or len(pairs) == 1:
                p = {"mae": _p_of_larger_error, "dice": _p_of_lower_mean}.get(name, _p_of_worse)(own, rest)
                yield Gap(column, group, name, own.hits / own.trials, rest.hits / rest.trials, p)


def _p_of_larger_error(own: Moments, rest: Moments) -> float:
    if min(own.hits, rest.hits) <= 0:
        return 1
    means = own.hits / own.trials, rest.hits / rest.trials
    return _welch(own, rest, math.log(means[1] / means[0]), scales=means)


def _p_of_lower_mean(own: Moments, rest: Moments) -> float:
    return _welch(own, rest, own.hits / own.trials - rest.hits / rest.trials)


def _welch(own: Moments, rest: Moments, difference: float, scales: tuple[float, float] = (1, 1)) -> float:
    """The one-sided p-value of a difference this low. Each side's standard error is divided by its scale."""
    from scipy.special import stdtr

    if (patients := min(own.patients, rest.patients)) < 2:
        return 1
    variances = (variance_by_patient(side) * side.patients / (side.patients - 1) for side in (own, rest))
    error = math.sqrt(sum(variance / scale**2 for variance, scale in zip(variances, scales, strict=True)))
    return float(stdtr(patients - 1, difference / error)) if error else 1


def _p_of_worse(own: Moments, rest: Moments) -> float:
    from scipy.stats import hypergeom

    trials = [max(1, round(effective_trials(side))) for side in (own, rest)]
    hits = [round(size * min(1, side.hits / side.trials)) for size, side in zip(trials, (own, rest), strict=True)]
    return float(hypergeom.cdf(hits[0], sum(trials), sum(hits), trials[0]))
