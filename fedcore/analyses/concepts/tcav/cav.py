"""Concept activation vectors (CAVs), their TCAV scores (Kim et al. 2018), and a permutation test of significance.

The test compares a concept's examples with its negatives along the class's mean gradient, and needs one small sum. The
usual t-test over redrawn negatives keeps the concept's own sample fixed, and so passes many random concepts.
"""

import warnings
from typing import Annotated, Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.protocol.sums import GROUPS, Bounds

SHUFFLES = 999
FALSE_DISCOVERY_RATE = 0.05


class CavSums(Value):
    weighted: Array  # (concepts, channels): each site's unit CAV times its number of curated segments

    def averaged(self) -> np.ndarray:
        return unit(self.weighted)


class Sensitivities(Value):
    """Sums of the directional derivatives along each CAV, over the held-out images of the concept's class."""

    images: Annotated[Array, GROUPS]
    positive: Annotated[Array, Bounds(low=0)]  # images whose logit rises along the CAV
    cosine: Array  # between gradient and CAV, summed
    square: Annotated[Array, Bounds(low=0)]  # of that cosine

    @classmethod
    def zero(cls, concepts: int) -> Self:
        images, positive = np.zeros((2, concepts), np.int64)
        return cls(images=images, positive=positive, cosine=np.zeros(concepts), square=np.zeros(concepts))

    def count(self, gradients: np.ndarray, cavs: np.ndarray, concepts: np.ndarray) -> None:
        """Adds some images' `gradients` (images, channels) to the sums of those `concepts` that have a CAV."""
        concepts = concepts & cavs.any(axis=1)
        cosines = unit(gradients) @ cavs[concepts].T
        self.images[concepts] += len(gradients)
        self.positive[concepts] += (cosines > 0).sum(axis=0)
        self.cosine[concepts] += cosines.sum(axis=0)
        self.square[concepts] += (cosines**2).sum(axis=0)


def fit_cav(concept: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """The unit normal of a class-balanced L2 logistic regression, pointing to the concept's activations."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    if not (len(concept) and len(negatives)):
        return np.zeros(concept.shape[1])
    both = np.vstack([concept, negatives], dtype=float)
    is_concept = np.arange(len(both)) < len(concept)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the direction converges long before the norm
        model = LogisticRegression(class_weight="balanced", max_iter=500).fit(both - both.mean(axis=0), is_concept)
    return unit(model.coef_[0])


def logistic_loss(
    centred: np.ndarray, signs: np.ndarray, weights: np.ndarray, cav: np.ndarray
) -> tuple[float, np.ndarray]:
    """The weighted logistic loss summed over examples, and its gradient. The `cav`'s last entry is its intercept."""
    margins = signs * (centred @ cav[:-1] + cav[-1])
    derivatives = -weights * signs * np.exp(-np.logaddexp(0, margins))
    return float(weights @ np.logaddexp(0, -margins)), np.append(derivatives @ centred, derivatives.sum())


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scales vectors to unit L2 norm. A zero vector stays zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def contrasts(
    values: np.ndarray, is_concept: np.ndarray, images: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """One site's part of the permutation test's statistic: the observed value, and then one for each shuffle.

    An image's segments are correlated, so whole images are shuffled, and one that has the concept is never a negative.
    Where a site has groups of segments they take the place of `images`, as the shuffled sums could be solved for each
    unit.
    """
    is_used = is_concept | ~np.isin(images, images[is_concept])
    _, first, units, sizes = np.unique(images[is_used], return_index=True, return_inverse=True, return_counts=True)
    if len(np.unique(roles := is_concept[is_used][first])) < 2:
        return np.zeros(1 + SHUFFLES)
    means = np.bincount(units, values[is_used]) / sizes
    return np.vstack([roles, random.permuted(np.tile(roles, (SHUFFLES, 1)), axis=1)]) @ (means - means.mean())


def tested(summed: np.ndarray) -> tuple[float, float] | None:
    """The two-sided p-value, and the z-score against the shuffles. None if no site could shuffle."""
    if not (std := float(np.sqrt(np.mean(summed[1:] ** 2)))):
        return None
    return float(np.mean(np.abs(summed) >= abs(summed[0]) - 1e-9 * std)), float(summed[0] / std)


def corrected(p_values: list[float | None]) -> list[float | None]:
    """The q-values of Benjamini and Hochberg (1995), among the concepts that were tested."""
    from scipy.stats import false_discovery_control

    adjusted = iter(false_discovery_control([p for p in p_values if p is not None]).reshape(-1).tolist())
    return [None if p is None else next(adjusted) for p in p_values]
