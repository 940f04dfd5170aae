"""L-BFGS (Liu and Nocedal 1989) on losses summed over sites, for many L2-penalised linear models at once.

scipy's implementation calls a function for each evaluation. Here each evaluation is a round, so the optimiser's whole
state is a value that can be journalled between rounds.
"""

from collections.abc import Callable
from typing import Annotated, Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.protocol.federation import Federation
from fedcore.protocol.sums import GROUPS, Bounds
from fedcore.protocol.tasks import Task

MEMORY, MAX_PASSES = 8, 150
TOLERANCE = 1e-3  # on |gradient| / |weights|. With the penalty, that is about the relative distance to the optimum.
ARMIJO, BACKTRACK = 1e-4, 0.3  # Armijo's constant, and the factor that shrinks a step that fails it


class Losses(Value):
    """Each model's loss and gradient, summed over its examples, and the number of those."""

    losses: Annotated[Array, Bounds(low=0)]  # (models,)
    gradients: Array  # (models, weights)
    examples: Annotated[Array, GROUPS]

    @classmethod
    def zero(cls, weights: np.ndarray) -> Self:
        models = len(weights)
        return cls(losses=np.zeros(models), gradients=np.zeros(weights.shape), examples=np.zeros(models, int))


class LbfgsState(Value):
    """The state of L-BFGS with a backtracking line search."""

    weights: Array  # (models, weights)
    trial: Array  # the weights that the next round evaluates
    there: Losses  # the losses and gradients at `weights`, with the penalty
    moves: Array  # the s history (MEMORY, models, weights): the steps taken, the latest last
    turns: Array  # the y history: the changes in the gradient that those steps made
    passes: int = 0

    @classmethod
    def from_zero(cls, models: int, size: int) -> Self:
        weights, history = np.zeros((models, size)), np.zeros((MEMORY, models, size), np.float32)
        return cls(weights=weights, trial=weights, there=Losses.zero(weights), moves=history, turns=history)

    @property
    def is_done(self) -> np.ndarray:
        gradient_norms, weight_norms = (np.linalg.norm(rows, axis=1) for rows in (self.there.gradients, self.weights))
        return (gradient_norms <= TOLERANCE * weight_norms + 1e-9) & (self.passes > 0)

    def after(self, summed: Losses, intercepts: int) -> "LbfgsState":
        """The next state, given the losses at `trial`. The last `intercepts` weights are not penalised."""
        penalised = self.trial * (np.arange(self.trial.shape[1])[::-1] >= intercepts)
        losses, gradients = summed.losses + _dot(penalised, penalised) / 2, summed.gradients + penalised
        old, s, y = self.there, self.trial - self.weights, gradients - self.there.gradients
        data_changed = summed.examples != old.examples  # a site joined or left, so the losses are not comparable
        is_accepted = ~self.is_done & (data_changed | (losses <= old.losses + ARMIJO * _dot(old.gradients, s)))
        has_curvature, accepted = (is_accepted & ~data_changed & (_dot(s, y) > 1e-12))[:, None], is_accepted[:, None]
        s_history, y_history = (
            np.where(has_curvature, np.concatenate([past[1:], latest[None]], dtype=np.float32), past)
            for past, latest in ((self.moves, s), (self.turns, y))
        )
        current = Losses(
            losses=np.where(is_accepted, losses, old.losses),
            gradients=np.where(accepted, gradients, old.gradients),
            examples=np.where(is_accepted, summed.examples, old.examples),
        )
        weights = np.where(accepted, self.trial, self.weights)
        trial = weights + np.where(accepted, _direction(current.gradients, s_history, y_history), BACKTRACK * s)
        return LbfgsState(
            weights=weights, trial=trial, there=current, moves=s_history, turns=y_history, passes=self.passes + 1
        )


async def minimise(
    fed: Federation, key: str, start: LbfgsState, intercepts: int, task_at: Callable[[np.ndarray], Task[Losses]]
) -> LbfgsState:
    """Runs L-BFGS until every model has converged, or for MAX_PASSES. `task_at` makes the task for given weights."""

    async def step(fed: Federation, state: LbfgsState) -> LbfgsState:
        return state.after(await fed.sum("losses", task_at(state.trial)), intercepts)

    return await fed.loop(key, start, step, until=lambda end: bool(end.is_done.all()) or end.passes == MAX_PASSES)


def _direction(gradients: np.ndarray, s_history: np.ndarray, y_history: np.ndarray) -> np.ndarray:
    """The search direction, by the two-loop recursion. History slots that are still 0 have no effect."""
    curvatures, direction, alphas = _dot(s_history, y_history), -gradients, []
    rhos = (curvatures > 0) / curvatures.clip(min=1e-30)
    for s, y, rho in zip(s_history[::-1], y_history[::-1], rhos[::-1], strict=True):
        alphas.append(rho * _dot(s, direction))
        direction = direction - alphas[-1][:, None] * y
    first_scale = 1 / np.linalg.norm(gradients, axis=1).clip(min=1)
    gamma = curvatures[-1] / _dot(y_history[-1], y_history[-1]).clip(min=1e-30)
    direction = direction * np.where(curvatures[-1] > 0, gamma, first_scale)[:, None]
    for s, y, rho, alpha in zip(s_history, y_history, rhos, reversed(alphas), strict=True):
        direction = direction + (alpha - rho * _dot(y, direction))[:, None] * s
    return direction


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", a, b, dtype=float)
