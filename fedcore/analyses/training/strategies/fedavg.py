"""Federated averaging (McMahan et al. 2017), w += Σ n·Δ / Σ n, and FedProx (Li et al. 2020)."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from fedcore.analyses.training.strategies.base import FIT, Round, SiteHalf, Step, Strategy, StrategyState
from fedcore.analyses.training.tasks import Train
from fedcore.analyses.training.update import Update, in_proportion, stepped
from fedcore.models.classifier import Weights
from fedcore.protocol.federation import Federation

if TYPE_CHECKING:
    from torch import Tensor


class ServerStep(NamedTuple):
    step: Weights  # to be added to the parameters
    state: StrategyState
    gain: float | Weights = 1  # what the round's mean delta is multiplied by, over this and all later steps


class FedAvg(Strategy):
    """The mean of the sampled sites' updates. A subclass may pass it through `server_step`."""

    async def step(self, fed: Federation, round: Round) -> Step:
        return (await self.average(fed, round))[0]

    async def average(self, fed: Federation, round: Round) -> tuple[Step, Update]:
        """The round's step, and the sum of the updates that it came from."""
        fed, task = fed.sampled(round.preferences), round.task
        total, updates = await fed.itemise(FIT, task) if round.tracks_contributions else (await fed.sum(FIT, task), {})
        if task.noise and task.noise.level == "site":  # a divisor that no site's data can change (McMahan et al. 2018)
            total = total.model_copy(update={"examples": len(fed.sites)})
        step, state, gain = self.server_step(total.mean_change(), round)
        shares = {site: update.examples for site, update in (updates or {}).items()}
        contributions = in_proportion(round.weights, updates or {}, shares, gain, whole=total.examples)
        weights = stepped(round.weights, step, total)
        return Step(weights, total.loss / total.examples, state, contributions, total.examples), total

    def server_step(self, delta: Weights, round: Round) -> ServerStep:
        """What the hub makes of the parameters' mean delta. An override needs "server optimiser"."""
        return ServerStep(delta, round.state)


class FedProx(FedAvg):
    """FedAvg, with μ/2·‖w − w₀‖² added to each site's loss. It pulls the site back to the round's first weights."""

    def site_half(self, task: Train, state: Weights) -> SiteHalf | None:
        return ProximalTerm(task.spec.proximal_mu) if task.spec.proximal_mu else None


class ProximalTerm(SiteHalf):
    def __init__(self, mu: float) -> None:
        self._mu = mu
        self._anchors: dict[str, Tensor] = {}

    def correct(self, parameters: Mapping[str, "Tensor"], gradients: Mapping[str, "Tensor"]) -> Mapping[str, "Tensor"]:
        anchors = self._anchors = self._anchors or {name: tensor.clone() for name, tensor in parameters.items()}
        return {name: gradients[name] + self._mu * (tensor - anchors[name]) for name, tensor in parameters.items()}
