"""Concept activation vectors, and the scores that they give (Kim et al. 2018).

A permutation test of a concept against its negatives, along the class's mean gradient, in one small sum.

The usual t-test over redrawn negatives keeps the concept's own sample fixed, and so passes many random concepts.
"""

import warnings
from typing import Annotated, Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.protocol.sums import GROUPS, Bounds

SHUFFLES = 999
FALSE_DISCOVERIES = 0.05


class CavSums(Value):
    weighted: Array  # (concepts, channels): each site's unit CAV times its number of curated segments

    def averaged(self) -> np.ndarray:
        return unit(self.weighted)


class Sensitivities(Value):
    """For each concept, over its class's held-out images."""

    images: Annotated[Array, GROUPS]
    positive: Annotated[Array, Bounds(low=0)]  # images whose logit rises along the CAV
    cosine: Array  # between gradient and CAV, summed
    square: Annotated[Array, Bounds(low=0)]  # of that cosine

    @classmethod
    def zero(cls, concepts: int) -> Self:
        images, positive = np.zeros((2, concepts), np.int64)
        return cls(images=images, positive=positive, cosine=np.zeros(concepts), square=np.zeros(concepts))

    def count(self, gradients: np.ndarray, cavs: np.ndarray, concepts: np.ndarray) -> None:
        """Adds images' `gradients` (images, channels) to those of the `concepts` that have a CAV."""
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
        warnings.simplefilter("ignore", ConvergenceWarning)  # the direction settles long before the length
        model = LogisticRegression(class_weight="balanced", max_iter=500).fit(both - both.mean(axis=0), is_concept)
    return unit(model.coef_[0])


def logistic_loss(
    centred: np.ndarray, signs: np.ndarray, weights: np.ndarray, cav: np.ndarray
) -> tuple[float, np.ndarray]:
    """Summed over examples with those `weights`, and its gradient. The `cav`'s last number is its intercept."""
    margins = signs * (centred @ cav[:-1] + cav[-1])
    slopes = -weights * signs * np.exp(-np.logaddexp(0, margins))
    return float(weights @ np.logaddexp(0, -margins)), np.append(slopes @ centred, slopes.sum())


def unit(vectors: np.ndarray) -> np.ndarray:
    """A vector of zeros stays one."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def contrasts(
    values: np.ndarray, is_concept: np.ndarray, images: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """One site's part of the statistic: as it is, and then after each shuffle.

    The segments of an image are alike, so whole images are shuffled. One that has the concept is no negative.
    Groups of segments take the place of `images` where a site has them, as the shuffles' sums can be solved for each.
    """
    counts = is_concept | ~np.isin(images, images[is_concept])
    _, first, places, sizes = np.unique(images[counts], return_index=True, return_inverse=True, return_counts=True)
    if len(np.unique(roles := is_concept[counts][first])) < 2:
        return np.zeros(1 + SHUFFLES)
    means = np.bincount(places, values[counts]) / sizes
    return np.vstack([roles, random.permuted(np.tile(roles, (SHUFFLES, 1)), axis=1)]) @ (means - means.mean())


def tested(summed: np.ndarray) -> tuple[float, float] | None:
    """The two-sided p, and the contrast in standard deviations of the shuffles'. None if no site could shuffle."""
    if not (spread := float(np.sqrt(np.mean(summed[1:] ** 2)))):
        return None
    return float(np.mean(np.abs(summed) >= abs(summed[0]) - 1e-9 * spread)), float(summed[0] / spread)


def corrected(ps: list[float | None]) -> list[float | None]:
    """By Benjamini and Hochberg (1995), among those that were tested."""
    from scipy.stats import false_discovery_control

    adjusted = iter(false_discovery_control([p for p in ps if p is not None]).reshape(-1).tolist())
    return [None if p is None else next(adjusted) for p in ps]
