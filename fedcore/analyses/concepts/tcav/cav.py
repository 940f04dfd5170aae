"""Concept activation vectors (CAVs), and their TCAV scores (Kim et al. 2018)."""

import warnings
from typing import Annotated, Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.protocol.sums import GROUPS, Bounds


class CavSums(Value):
    weighted: Array  # (concepts, fits, channels): each site's unit CAV times its number of curated segments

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


def logistic_losses(
    centred: np.ndarray, signs: np.ndarray, weights: np.ndarray, cavs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each CAV's logistic loss and its gradient, with the examples weighted by `weights` (fits, examples).

    The last element of each of the `cavs` is its intercept.
    """
    padded = np.column_stack([centred, np.ones(len(centred))])
    margins = signs * (cavs @ padded.T)
    derivatives = -weights * signs * np.exp(-np.logaddexp(0, margins))
    return (weights * np.logaddexp(0, -margins)).sum(axis=1), derivatives @ padded


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scales vectors to unit L2 norm. A zero vector stays zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)
