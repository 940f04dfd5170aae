"""Paired tests of two models on the same examples: for `fedcore compare`, and for what a site is worth.

A figure is a ratio of two sums over patients, so the difference and its variance follow from moments that sites can add
up. AUROC takes that form through its jackknife pseudo-values, as in DeLong's test.
"""

from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np

from fedcore.analyses.evaluation.tasks import Evaluate
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Classifier
from fedcore.models.predicting import problem_of
from fedcore.problems.cases import Cases, ClassCases, Ratio
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS
from fedcore.protocol.tasks import Task, task

COMPARED = ("accuracy", "sensitivity", "specificity", "auroc", "mae", "dice")


class Change(Value):
    value: float
    interval: tuple[float, float] | None  # 95%


class PairedTest(NamedTuple):
    first: float
    second: float
    change: Change
    p: float


class PairedRatio(Value):
    """The moments over patients of a figure's numerator and denominator, under one model and then under another."""

    sums: Array  # (4,)
    products: Array  # (4, 4)

    def test(self, patients: int) -> PairedTest | None:
        """Tests the change from the first model to the second, with a variance by the delta method."""
        from scipy.stats import t

        tops, bottoms = self.sums.reshape(2, 2).T
        if not bottoms.all():
            return None
        first, second = ratios = tops / bottoms
        gradient = (np.stack([np.ones(2), -ratios], axis=1) / bottoms[:, None] * [[-1], [1]]).ravel()
        if patients < 2:
            return PairedTest(first, second, Change(value=second - first, interval=None), p=1)
        # The last term adds one patient who changed. Without it, models that agree on a few patients get no variance.
        variance = max(0, gradient @ self.products @ gradient) * patients / (patients - 1) + 1 / bottoms.min() ** 2
        half_width = t.ppf(0.975, patients - 1) * np.sqrt(variance)
        change = Change(value=second - first, interval=(second - first - half_width, second - first + half_width))
        return PairedTest(first, second, change, 2 * t.sf(abs(change.value) / np.sqrt(variance), patients - 1))


class PairedFigures(Value):
    patients: Annotated[int, GROUPS]
    figures: dict[str, PairedRatio]

    @classmethod
    def of(cls, ours: dict[str, Ratio], theirs: dict[str, Ratio], patients: np.ndarray) -> Self:
        distinct, numbers = np.unique(patients, return_inverse=True)
        figures = {}
        for name in ours:
            parts = np.array([np.bincount(numbers, one, len(distinct)) for one in (*ours[name], *theirs[name])], float)
            figures[name] = PairedRatio(sums=parts.sum(axis=1), products=parts @ parts.T)
        return cls(patients=len(distinct), figures=figures)

    def tests(self) -> dict[str, PairedTest]:
        return {name: test for name, own in self.figures.items() if (test := own.test(self.patients))}

    def changes(self) -> dict[str, Change]:
        return {name: test.change for name, test in self.tests().items()}


def paired(first: Cases, second: Cases, positive: int | None) -> PairedFigures:
    return PairedFigures.of(first.ratios(positive), second.ratios(positive), first.patients)


def paired_for_comparison(first: Cases, second: Cases, positive: int | None, least: int = 1) -> PairedFigures:
    """The paired statistics of the figures in `COMPARED`. Errors are in the first model's standard units.

    If some class has fewer than `least` patients, a classifier gets only its accuracy.
    """

    def ratios(cases: Cases) -> dict[str, Ratio]:
        found = {name: ratio for name, ratio in cases.ratios(positive).items() if name in COMPARED}
        if "mae" in found:
            found["mae"] = found["mae"][0] * cases.scale.spread / first.scale.spread, found["mae"][1]
        if isinstance(cases, ClassCases):
            found["auroc"] = _pseudo_values_of_auroc(cases, positive)
            sizes = (len(set(cases.patients[rows])) for rows in cases.strata().T)
            if any(0 < size < least for size in sizes):
                none = np.zeros(len(cases.labels))
                found |= {name: (none, none) for name in found if name != "accuracy"}
        return found

    return PairedFigures.of(ratios(first), ratios(second), first.patients)


def _pseudo_values_of_auroc(cases: ClassCases, positive: int | None) -> Ratio:
    """Each example's pseudo-value. Their mean is the positive class's AUROC, or else the mean AUROC of the classes.

    The placements of the rarer side are not centred, as in McNemar's test. If they were, a class of one patient would
    add nothing to the variance, and a class of a few would often add too little.
    """
    from scipy.stats import rankdata

    count, by_class = len(cases.labels), []
    for label in range(cases.logits.shape[1]) if positive is None else [positive]:
        is_positive, scores = cases.is_positive[:, label], cases.probabilities[:, label]
        if 0 < (positives := is_positive.sum()) < count:
            others_below = rankdata(scores)  # less the rank among its own kind
            for kind in (is_positive, ~is_positive):
                others_below[kind] -= rankdata(scores[kind])
            placements = np.where(is_positive, others_below / (count - positives), 1 - others_below / positives)
            area, sizes = placements[is_positive].mean(), np.where(is_positive, positives, count - positives)
            is_commoner = is_positive == (2 * positives > count)
            by_class.append(count * (placements - area * is_commoner) / sizes)
    return (np.mean(by_class, axis=0), np.ones(count)) if by_class else (np.zeros(count), np.zeros(count))


@task("CompareModels")
class CompareModels(Task[PairedFigures]):
    """Tests two models. Their counts of right answers or summed errors leave, with the products of those by patient."""

    work: ClassVar[str] = "evaluate"
    first: Classifier
    second: Classifier

    def run(self, site: Site) -> PairedFigures:
        first, second = (Evaluate(model=model, splits=["test"]).cases(site)[1] for model in (self.first, self.second))
        return paired(first, second, self.first.card.positive)

    def zero(self) -> PairedFigures:
        none = problem_of(self.first.card).unanswered([], self.first.card.classes)
        return paired(none, none, self.first.card.positive)
