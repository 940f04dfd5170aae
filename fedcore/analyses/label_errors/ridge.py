"""A ridge regression from embeddings to classes, which scores each patient as if it had been fitted without them.

It is fitted from one sum over the sites, and equals the fit on their pooled data. Leaving a patient out has a closed
form, so cross-validation costs no further fit, and a wrong label never supports itself.
"""

from typing import Annotated, Self

import numpy as np
from scipy.special import log_softmax

from fedcore.core.values import Array, Value
from fedcore.protocol.sums import GROUPS

PENALTIES = np.geomspace(0.01, 30, 8)  # on squared weights, for embeddings of unit length
SCALES = np.geomspace(1, 32, 16)  # by which a score becomes a logit


class Moments(Value):
    counts: Annotated[Array, GROUPS]  # (classes,)
    sums: Array  # (classes, features)
    products: Array  # (features, features)

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, classes: int) -> Self:
        sums = np.zeros((classes, features.shape[1]))
        np.add.at(sums, labels, features)
        return cls(counts=np.bincount(labels, minlength=classes), sums=sums, products=features.T @ features)


class LeftOut:
    """Scores some of the examples that are in `total`, each by the regression on all other patients."""

    def __init__(self, total: Moments, features: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> None:
        self._examples = total.counts.sum()
        mean, self._shares = total.sums.sum(axis=0) / self._examples, total.counts / self._examples
        self._spectrum, basis = np.linalg.eigh(total.products - self._examples * np.outer(mean, mean))
        self._rotated = (features - mean) @ basis
        self._covariances = basis.T @ (total.sums - np.outer(total.counts, mean)).T
        self._targets = labels[:, None] == np.arange(len(total.counts))
        self._patients = len(set(patients))
        by_patient = np.split(np.argsort(patients, kind="stable"), np.cumsum(np.bincount(patients)))
        self._repeated = [rows for rows in by_patient if len(rows) > 1]

    def scores(self, penalty: float) -> np.ndarray:
        """The left-out scores as (examples, classes), by Allen's PRESS formula: residuals over 1 less the leverage."""
        shrunk = self._rotated / (self._spectrum + penalty)
        residuals = self._targets - self._shares - shrunk @ self._covariances
        left_out = residuals / (1 - 1 / self._examples - (shrunk * self._rotated).sum(axis=1, keepdims=True))
        for rows in self._repeated:
            leverages = 1 / self._examples + shrunk[rows] @ self._rotated[rows].T
            left_out[rows] = np.linalg.solve(np.eye(len(rows)) - leverages, residuals[rows])
        return self._targets - left_out

    def strangeness(self, penalty: float) -> np.ndarray:
        """For each label, how far these examples' mean embedding lies from that of the other sites' examples.

        It is Hotelling's statistic under the regression's own shrunken covariance, divided by its expectation. So it is
        about 1 if the sites look alike.
        """
        sizes, sums = self._targets.sum(axis=0), self._targets.T @ self._rotated
        rest, weights = np.rint(self._shares * self._examples) - sizes, 1 / (self._spectrum + penalty)
        offsets = sums / sizes.clip(min=1)[:, None] - (self._covariances.T - sums) / rest.clip(min=1)[:, None]
        by_chance = (self._spectrum @ weights) / self._examples * (1 / sizes.clip(min=1) + 1 / rest.clip(min=1))
        return (offsets**2 @ weights) / by_chance.clip(min=1e-12) * self._patients / max(1, sizes.sum())

    def losses(self) -> np.ndarray:
        """The summed cross-entropy, as (PENALTIES, SCALES)."""
        by_penalty = map(self.scores, PENALTIES)
        return np.array([[-log_softmax(by * own, axis=1)[self._targets].sum() for by in SCALES] for own in by_penalty])


class Ridge(Value):
    """The regression: the pooled sums that it is fitted from, its penalty, and the scale of its logits."""

    total: Moments
    penalty: float
    scale: float

    @classmethod
    def best_by(cls, total: Moments, losses: np.ndarray) -> Self:
        penalty, scale = np.unravel_index(losses.argmin(), losses.shape)
        return cls(total=total, penalty=PENALTIES[penalty], scale=SCALES[scale])

    def logits(self, left_out: LeftOut) -> np.ndarray:
        return self.scale * left_out.scores(self.penalty)
