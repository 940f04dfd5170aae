"""SCAFFOLD (Karimireddy et al. 2020, option II): control variates that correct client drift on non-IID data.

Site i takes K steps y −= η·(g − cᵢ + c) from the global weights x, and then sets cᵢ⁺ = cᵢ − c + (x − y) / (K·η). The
hub adds the sites' mean delta to x, which is the paper's global step size of 1. Its c is the mean of cᵢ over all N
sites, where a site that has not trained yet has cᵢ = 0. As in the paper, every site has the same weight.

The hub needs only the sums of the deltas and of cᵢ⁺ − cᵢ, so both go through the secure sum. A round sends twice the
bytes of FedAvg's.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedcore.analyses.training.strategies.base import FIT, Round, SiteHalf, SiteState, Step, StrategyState
from fedcore.analyses.training.strategies.fedavg import FedAvg
from fedcore.analyses.training.tasks import Train
from fedcore.core.errors import FedcoreError, InputError
from fedcore.models.classifier import Weights
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import staged_name
from fedcore.spec.train import Needs, TrainSpec

if TYPE_CHECKING:
    from torch import Tensor

# Kept beside the control variates, under a name that no parameter has: how often they have all been reset to zero.
RESETS = ".resets"


class Scaffold(FedAvg):
    """The hub's half. Its state is Σ cᵢ and not c, so that c stays the mean when a site joins."""

    needs = Needs({"site state", "exact updates"})  # (x − y) / (K·η) would magnify noise, and keep it for later rounds
    weighs_by_examples = False

    async def step(self, fed: Federation, round: Round) -> Step:
        state = round.state.arrays or {RESETS: np.array(0)}
        summed = {name: state.get(name, zero) for name, zero in self.zero_extras(round.task).items()}
        control = {name: np.asarray(total / len(fed.sites)) for name, total in summed.items()}
        task = round.task.model_copy(update={"broadcast": control | {RESETS: state[RESETS]}})
        step, total = await self.average(fed, replace(round, task=task))

        setbacks = (await fed.participation(FIT)).setbacks or {}
        if any(staged_name(SiteState) in own.lost for own in setbacks.values()):
            # A lost cᵢ cannot be taken out of the sum, where it would bias every later round. So all start from zero.
            return step._replace(state=StrategyState(arrays={RESETS: np.asarray(state[RESETS] + 1)}))
        summed = {name: np.asarray(summed[name] + delta) for name, delta in (total.extras or {}).items()}
        return step._replace(state=StrategyState(arrays=state | summed))

    def site_half(self, task: Train, state: Weights) -> SiteHalf:
        return ControlVariate(task, state)

    def zero_extras(self, task: Train) -> Weights:
        return {name: np.zeros_like(task.model.weights[name]) for name in task.parts.parameters}

    def check(self, spec: TrainSpec) -> None:
        if spec.optimizer != "sgd" or spec.momentum or spec.warmup_steps or spec.has_own_trainer:
            raise InputError(
                "spec.train.strategy is scaffold, whose correction is defined for plain SGD only. "
                'Set "optimizer: sgd" and "momentum: 0", without a warm-up or a trainer.'
            )
        if spec.personalize != "none":
            raise InputError("spec.train.personalize: scaffold needs every site to start from the global model.")


class ControlVariate(SiteHalf):
    """A site's half. The change of its control variate leaves with its update, and the variate itself stays."""

    def __init__(self, task: Train, state: Weights) -> None:
        broadcast = task.broadcast or {RESETS: np.array(0)}  # a dry run has no hub
        self._task, self._resets = task, broadcast[RESETS]
        own = state if state.get(RESETS) == self._resets else {}
        self._global = {name: broadcast.get(name, np.float32(0)) for name in task.parts.parameters}
        self._own = {name: own.get(name, np.float32(0)) for name in task.parts.parameters}
        self._corrections: dict[str, Tensor] = {}
        self._steps: Tensor | int = 0

    def correct(self, parameters: Mapping[str, "Tensor"], gradients: Mapping[str, "Tensor"]) -> Mapping[str, "Tensor"]:
        import torch

        corrections = self._corrections = self._corrections or {
            name: gradient.new_tensor(self._global[name] - self._own[name]) for name, gradient in gradients.items()
        }
        # In float16 a step whose gradients overflow is skipped, and must not count towards K.
        self._steps = self._steps + torch.stack([gradient.sum() for gradient in gradients.values()]).isfinite().all()
        return {name: gradient + corrections[name] for name, gradient in gradients.items()}

    def finish(self, weights: Weights) -> tuple[Weights, Weights]:
        if not (steps := int(self._steps)):
            raise FedcoreError('None of its steps had finite gradients. Set "train.mixedPrecision: false".')
        before, scale = self._task.model.weights, steps * self._task.settings.learning_rate
        deltas = {name: np.asarray((before[name] - weights[name]) / scale - c) for name, c in self._global.items()}
        own = {name: np.asarray(self._own[name] + delta) for name, delta in deltas.items()}
        return own | {RESETS: self._resets}, deltas
