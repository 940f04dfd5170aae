"""L-BFGS (Liu and Nocedal 1989) on summed losses, for many L2-penalised linear models in the same rounds.

scipy's calls a function for each evaluation. Here each is a round, and all that lies between two must be journalled.
"""

from collections.abc import Callable
from typing import Annotated, Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.protocol.federation import Federation
from fedcore.protocol.sums import GROUPS, Bounds
from fedcore.protocol.tasks import Task

MEMORY, MAX_PASSES = 8, 150
TOLERANCE = 1e-3  # of the gradient to the weights. With the penalty, that is about their distance from the best.
ENOUGH, SHORTER = 1e-4, 0.3  # Armijo's constant, and what becomes of a step that fails it


class Losses(Value):
    losses: Annotated[Array, Bounds(low=0)]  # (models,)
    gradients: Array  # (models, weights)
    examples: Annotated[Array, GROUPS]

    @classmethod
    def zero(cls, weights: np.ndarray) -> Self:
        return cls(
            losses=np.zeros(len(weights)), gradients=np.zeros(weights.shape), examples=np.zeros(len(weights), int)
        )


class Descent(Value):
    weights: Array  # (models, weights)
    trial: Array  # where the next round evaluates
    there: Losses  # at `weights`, with the penalty
    moves: Array  # (MEMORY, models, weights), the latest last
    turns: Array  # the changes in the gradient that they made
    passes: int = 0

    @classmethod
    def from_zero(cls, models: int, size: int) -> Self:
        weights, past = np.zeros((models, size)), np.zeros((MEMORY, models, size), np.float32)
        return cls(weights=weights, trial=weights, there=Losses.zero(weights), moves=past, turns=past)

    @property
    def is_done(self) -> np.ndarray:
        slopes, lengths = (np.linalg.norm(rows, axis=1) for rows in (self.there.gradients, self.weights))
        return (slopes <= TOLERANCE * lengths + 1e-9) & (self.passes > 0)

    def after(self, summed: Losses, intercepts: int) -> "Descent":
        """The last so many weights are `intercepts`, and have no penalty."""
        penalised = self.trial * (np.arange(self.trial.shape[1])[::-1] >= intercepts)
        losses, gradients = summed.losses + _dot(penalised, penalised) / 2, summed.gradients + penalised
        old, move, turn = self.there, self.trial - self.weights, gradients - self.there.gradients
        is_other = summed.examples != old.examples  # a site came or went, so the losses do not compare
        is_taken = ~self.is_done & (is_other | (losses <= old.losses + ENOUGH * _dot(old.gradients, move)))
        teaches, taken = (is_taken & ~is_other & (_dot(move, turn) > 1e-12))[:, None], is_taken[:, None]
        moves, turns = (
            np.where(teaches, np.concatenate([past[1:], latest[None]], dtype=np.float32), past)
            for past, latest in ((self.moves, move), (self.turns, turn))
        )
        there = Losses(
            losses=np.where(is_taken, losses, old.losses),
            gradients=np.where(taken, gradients, old.gradients),
            examples=np.where(is_taken, summed.examples, old.examples),
        )
        weights = np.where(taken, self.trial, self.weights)
        trial = weights + np.where(taken, _direction(there.gradients, moves, turns), SHORTER * move)
        return Descent(weights=weights, trial=trial, there=there, moves=moves, turns=turns, passes=self.passes + 1)


async def minimise(
    fed: Federation, key: str, start: Descent, intercepts: int, task_at: Callable[[np.ndarray], Task[Losses]]
) -> Descent:
    async def step(fed: Federation, descent: Descent) -> Descent:
        return descent.after(await fed.sum("losses", task_at(descent.trial)), intercepts)

    return await fed.loop(key, start, step, until=lambda end: bool(end.is_done.all()) or end.passes == MAX_PASSES)


def _direction(gradients: np.ndarray, moves: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The two-loop recursion. A place in the memory that is still 0 changes nothing."""
    curvatures, way, factors = _dot(moves, turns), -gradients, []
    inverses = (curvatures > 0) / curvatures.clip(min=1e-30)
    for move, turn, inverse in zip(moves[::-1], turns[::-1], inverses[::-1], strict=True):
        factors.append(inverse * _dot(move, way))
        way = way - factors[-1][:, None] * turn
    first = 1 / np.linalg.norm(gradients, axis=1).clip(min=1)
    way = (
        way * np.where(curvatures[-1] > 0, curvatures[-1] / _dot(turns[-1], turns[-1]).clip(min=1e-30), first)[:, None]
    )
    for move, turn, inverse, factor in zip(moves, turns, inverses, reversed(factors), strict=True):
        way = way + (factor - inverse * _dot(turn, way))[:, None] * move
    return way


def _dot(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", some, others, dtype=float)
