"""Tests whether the model does worse in a group of patients than in the column's other groups.

Each is Fisher's exact test at the effective sample sizes, so that a patient's examples do not count as independent.
Bonferroni's correction over all groups and figures keeps the chance of any false alarm in a report below `ALPHA`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fedcore.analyses.evaluation.groups import FIGURES, ByGroup
from fedcore.analyses.evaluation.intervals import effective_trials
from fedcore.problems.patients import Moments

ALPHA = 0.05
NOTABLE = 0.05  # a smaller gap is not worth a finding, however sure it is


class Gap(NamedTuple):
    column: str
    group: str
    figure: str
    own: float
    others: float
    p: float


def gaps(by_group: ByGroup) -> list[Gap]:
    """The groups that are really worse, with corrected p-values."""
    tested = [gap for column, groups in by_group.items() for gap in _compared(column, groups)]
    corrected = (gap._replace(p=gap.p * len(tested)) for gap in tested)
    return [gap for gap in corrected if gap.p < ALPHA and gap.others - gap.own >= NOTABLE]


def _compared(column: str, groups: dict[str, list[Moments]]) -> Iterator[Gap]:
    """Accuracy also follows a group's mix of classes, so sensitivity and specificity replace it where they exist."""
    for group, figures in groups.items():
        pairs = {}
        for index, name in enumerate(FIGURES[:3]):
            others = [moments[index] for other, moments in groups.items() if other != group and moments[index].trials]
            if figures[index].trials and others:
                pairs[name] = figures[index], Moments(*map(sum, zip(*others, strict=True)))
        for name, (own, rest) in pairs.items():
            if name != "accuracy" or len(pairs) == 1:
                yield Gap(column, group, name, own.hits / own.trials, rest.hits / rest.trials, _p_of_worse(own, rest))


def _p_of_worse(own: Moments, rest: Moments) -> float:
    from scipy.stats import hypergeom

    trials = [max(1, round(effective_trials(side))) for side in (own, rest)]
    hits = [round(size * min(1, side.hits / side.trials)) for size, side in zip(trials, (own, rest), strict=True)]
    return float(hypergeom.cdf(hits[0], sum(trials), sum(hits), trials[0]))
