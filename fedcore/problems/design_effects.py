"""Design effects: by how much the correlation among a patient's examples inflates the variance of F1 and AUROC.

To first order a metric is a sum of its examples' influences. The design effect is the variance of that sum with each
patient's influences added up first, over its variance with the examples apart (Obuchowski 1997, for AUROC). Influences
depend on the pooled results, so the sites compute them in a second pass.
"""

from typing import Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.problems.cases import ClassCases
from fedcore.problems.patients import by_patient
from fedcore.problems.ranking import Ranking, auroc, placements
from fedcore.problems.tallies import ConfusionStats, LabelStats

MAX_KNOTS, EXAMPLES_PER_KNOT = 64, 3
MIN_AUROC_EFFECT = 0.25  # patients with examples on both sides can lower the variance, as in a paired design


class Products(Value):
    """Sums of products of influences. Along the first axis, they are taken by patient and then by example."""

    f1: Array  # (2, macro and weighted F1)
    auroc: Array  # (2, classes, 4, 4), of a negative's placement, being one, a positive's placement and being one
    mean_auroc: Array  # (2,). By example, the classes are apart too.

    @classmethod
    def zero(cls, classes: int) -> Self:
        return cls(f1=np.zeros((2, 2)), auroc=np.zeros((2, classes, 4, 4)), mean_auroc=np.zeros(2))

    def f1_effects(self) -> np.ndarray:
        return _ratio(*self.f1).clip(min=1)

    def mean_auroc_effect(self) -> float:
        """The design effect of the mean AUROC, which includes the correlation among the classes' AUROCs."""
        return float(_ratio(*self.mean_auroc[:, None])[0].clip(min=MIN_AUROC_EFFECT))

    def auroc_effects(self) -> np.ndarray:
        apart, weights = self.auroc[1], []
        for value, member in ((0, 1), (2, 3)):
            size = apart[:, member, member].clip(min=1)
            weights += [1 / size, -apart[:, value, member] / size**2]  # an influence is (placement − its mean) / size
        variances = np.einsum("ic,kcij,jc->kc", weights, self.auroc, weights)
        return _ratio(*variances).clip(min=MIN_AUROC_EFFECT)


class Influences(Value):
    """What a site needs of the pooled results to compute its examples' influences. The placements are coarse."""

    f1: Array | None  # (macro and weighted F1, by being right, by the true class and by the predicted one, classes)
    placements: Array  # (classes, the score and a negative's and a positive's placement there, knots)
    areas: Array  # (classes,)
    weights: Array  # (classes, negatives and positives): the inverse of their share, or 0 for a class with no AUROC

    @classmethod
    def of(cls, tally: ConfusionStats | LabelStats, ranking: Ranking) -> Self:
        rankings = [ranking.of_class(label) for label in range(len(tally.positives))]
        sizes = np.stack([tally.examples - tally.positives, tally.positives], axis=1)
        return cls(
            f1=_f1_influences(tally.confusion) if isinstance(tally, ConfusionStats) else None,
            placements=np.stack([_knots(own) for own in rankings]),
            areas=np.array([auroc(own.counts) or 0.0 for own in rankings]),
            weights=tally.examples / sizes.clip(min=1) * sizes.all(axis=1, keepdims=True),
        )

    def products(self, cases: ClassCases) -> Products:
        products, is_positive = Products.zero(len(self.placements)), cases.is_positive
        if self.f1 is not None:
            labels, predicted = cases.labels, cases.predicted
            f1 = (self.f1[:, 0, labels] * (labels == predicted) + self.f1[:, 1, labels] + self.f1[:, 2, predicted]).T
            products.f1[:] = np.square(by_patient(f1, cases.patients)).sum(axis=0), np.square(f1).sum(axis=0)
        on_the_mean = np.zeros(len(is_positive))
        for label, (knots, *of_sides) in enumerate(self.placements):
            own = is_positive[:, label]
            of_negative, of_positive = (np.interp(cases.scores[:, label], knots, values) for values in of_sides)
            apart = np.stack([of_negative * ~own, ~own, of_positive * own, own], axis=1)
            together = by_patient(apart, cases.patients)
            products.auroc[:, label] = together.T @ together, apart.T @ apart
            influence = (np.where(own, of_positive, of_negative) - self.areas[label]) * self.weights[label, 1 * own]
            on_the_mean += influence
            products.mean_auroc[1] += influence @ influence
        products.mean_auroc[0] = np.square(by_patient(on_the_mean, cases.patients)).sum()
        return products


def _f1_influences(confusion: np.ndarray) -> np.ndarray:
    """An example's influence on macro and weighted F1, in the three parts that `Influences.f1` lists."""
    true, size = confusion.sum(axis=1), confusion.sum(axis=0) + confusion.sum(axis=1)
    f1, slope = 2 * confusion.diagonal() / size.clip(min=1), 1 / size.clip(min=1)
    of_each = np.stack([2 * slope, -f1 * slope, -f1 * slope])
    macro, weighted = of_each * true.sum() / (size > 0).sum(), of_each * true
    weighted[1] += f1 - np.average(f1, weights=true)  # an example also adds to its own class's weight
    return np.stack([macro, weighted])


def _knots(own: Ranking) -> np.ndarray:
    """A class's placement values at a few scores, evenly spaced along its ROC curve. The last one fills the array."""
    if not own.counts.any(axis=0).all():
        return np.zeros((3, MAX_KNOTS))
    of_negative, of_positive = placements(own.counts)
    count = int(np.clip(2 * own.counts.sum(axis=0).min() // EXAMPLES_PER_KNOT, 2, MAX_KNOTS))
    along = (1 - of_negative + of_positive) / 2
    levels = ((np.arange(MAX_KNOTS) + 0.5) / count).clip(max=1 - 0.5 / count)
    middles = (own.bins.lows + own.bins.highs - 1) / 2
    return np.stack([np.interp(levels, along, values) for values in (middles, of_negative, of_positive)])


def _ratio(by_patients: np.ndarray, by_examples: np.ndarray) -> np.ndarray:
    """The ratio of two variances. It is 1 where nothing varies, as for a model without mistakes."""
    return np.divide(by_patients, by_examples, out=np.ones(len(by_examples)), where=by_examples > 1e-12)
