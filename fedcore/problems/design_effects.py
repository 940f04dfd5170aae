"""Design effects: by how much the correlation among a patient's examples inflates the variance of F1 and AUROC.

To first order a metric is a sum of its examples' influences. The design effect is the variance of that sum with each
patient's influences added up first, over its variance with the examples apart (Obuchowski 1997, for AUROC). Influences
depend on the pooled results, so the sites compute them in a second pass.
"""

from typing import Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.problems.multiclass import Cases
from fedcore.problems.patients import by_patient
from fedcore.problems.ranking import Ranking, placements

MAX_KNOTS, EXAMPLES_PER_KNOT = 64, 3
MIN_AUROC_EFFECT = 0.25  # patients with examples on both sides can lower the variance, as in a paired design


class Products(Value):
    """Sums of products of influences, by patient and then by example along the first axis."""

    f1: Array  # (2, macro and weighted F1)
    auroc: Array  # (2, classes, 4, 4), of a negative's placement, being one, a positive's placement and being one

    @classmethod
    def zero(cls, classes: int) -> Self:
        return cls(f1=np.zeros((2, 2)), auroc=np.zeros((2, classes, 4, 4)))

    def f1_effects(self) -> np.ndarray:
        return _ratio(*self.f1).clip(min=1)

    def auroc_effects(self) -> np.ndarray:
        apart, weights = self.auroc[1], []
        for value, member in ((0, 1), (2, 3)):
            size = apart[:, member, member].clip(min=1)
            weights += [1 / size, -apart[:, value, member] / size**2]  # an influence is (placement − its mean) / size
        variances = np.einsum("ic,kcij,jc->kc", weights, self.auroc, weights)
        return _ratio(*variances).clip(min=MIN_AUROC_EFFECT)


class Influences(Value):
    """What a site needs of the pooled results to compute its examples' influences. The placements are coarse."""

    f1: Array  # (macro and weighted F1, by being right, by the true class and by the predicted one, classes)
    placements: Array  # (classes, the score and a negative's and a positive's placement there, knots)

    @classmethod
    def of(cls, confusion: np.ndarray, ranking: Ranking) -> Self:
        true, size = confusion.sum(axis=1), confusion.sum(axis=0) + confusion.sum(axis=1)
        f1, slope = 2 * confusion.diagonal() / size.clip(min=1), 1 / size.clip(min=1)
        of_each = np.stack([2 * slope, -f1 * slope, -f1 * slope])
        macro, weighted = of_each * true.sum() / (size > 0).sum(), of_each * true
        weighted[1] += f1 - np.average(f1, weights=true)  # an example also adds to its own class's weight
        knots = [_knots(ranking.of_class(label)) for label in range(len(confusion))]
        return cls(f1=np.stack([macro, weighted]), placements=np.stack(knots))

    def products(self, cases: Cases) -> Products:
        labels, predicted, products = cases.labels, cases.predicted, Products.zero(len(self.placements))
        f1 = (self.f1[:, 0, labels] * (labels == predicted) + self.f1[:, 1, labels] + self.f1[:, 2, predicted]).T
        products.f1[:] = np.square(by_patient(f1, cases.patients)).sum(axis=0), np.square(f1).sum(axis=0)
        for label, (knots, of_negative, of_positive) in enumerate(self.placements):
            scores, own = cases.scores[:, label], labels == label
            parts = [
                np.interp(scores, knots, of_negative) * ~own,
                ~own,
                np.interp(scores, knots, of_positive) * own,
                own,
            ]
            together = by_patient(apart := np.stack(parts, axis=1), cases.patients)
            products.auroc[:, label] = together.T @ together, apart.T @ apart
        return products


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
    """It is 1 where nothing varies, as for a model without mistakes."""
    return np.divide(by_patients, by_examples, out=np.ones(len(by_examples)), where=by_examples > 1e-12)
