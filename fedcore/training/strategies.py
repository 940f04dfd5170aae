"""One round's way from the sites' training to the next global weights, for each strategy."""

import asyncio
import math
from collections.abc import AsyncIterator
from typing import NamedTuple

from fedcore.bus.values import Value
from fedcore.errors import InputError
from fedcore.federation.buffering import Pending
from fedcore.federation.steps import Federation
from fedcore.models.classifier import Weights
from fedcore.spec.experiment import Participation
from fedcore.spec.train import ROBUST, TrainSpec
from fedcore.training import fedbuff, robust
from fedcore.training.fedavg import Update, averaged, stepped
from fedcore.training.fedopt import Moments, adam_step, momentum_step
from fedcore.training.tasks import Train

FIT = "fit"
SERVER_OPTIMISERS = {"fedavgm": momentum_step, "fedadam": adam_step}


class Memory(Value):
    """What a strategy carries from one round to the next."""

    moments: Moments = Moments()
    pending: Pending = Pending()


class Fitted(NamedTuple):
    weights: Weights
    loss: float
    memory: Memory


async def fit(fed: Federation, task: Train, memory: Memory, preferences: dict[str, float]) -> Fitted:
    spec, weights = task.spec, task.model.weights
    if spec.strategy == "fedbuff":
        return await _buffered(fed, task, memory)
    fed = fed.sampled(preferences)
    total = await (_robustly(fed, task) if spec.strategy in ROBUST else fed.sum(FIT, task))
    if optimiser := SERVER_OPTIMISERS.get(spec.strategy):
        step, moments = optimiser(memory.moments, total.mean_change(), spec.server_learning_rate, spec.server_momentum)
        return Fitted(stepped(weights, step, total), total.loss / total.examples, Memory(moments=moments))
    return Fitted(averaged(weights, total), total.loss / total.examples, memory)


def check_enough_sites(spec: TrainSpec, participation: Participation, trainers: int) -> None:
    fewest = min(participation.sample_size(trainers), participation.quorum or trainers)
    if spec.strategy in ROBUST and fewest < (needed := robust.sites_needed(spec.strategy, spec.faulty_sites)):
        raise InputError(
            f"To withstand {spec.faulty_sites} faulty, {spec.strategy} needs {needed} sites in every round, and a "
            f"round here may have {fewest}. Add sites, raise participation.quorum or fraction, or change the strategy."
        )


async def _robustly(fed: Federation, task: Train) -> Update:
    strategy, faulty = task.spec.strategy, task.spec.faulty_sites

    async def combine(replies: AsyncIterator[tuple[str, Update]]) -> Update:
        updates = [update async for _, update in replies]
        if len(updates) < robust.sites_needed(strategy, faulty):  # some were rejected, and the round stays open
            return task.zero()
        return await asyncio.to_thread(robust.combined, updates, strategy, faulty)

    return await fed.combine(FIT, task, Update, combine)


async def _buffered(fed: Federation, task: Train, memory: Memory) -> Fitted:
    spec = task.spec
    size = spec.buffer_size or math.ceil(len(fed.sampled().sites) / 2)
    flush = await fed.flush(FIT, task, memory.pending, fedbuff.weight_of, size, spec.staleness_cap)
    total, updates = flush.total, len((await fed.attendance(FIT)).counted)
    weights = fedbuff.flushed(task.model.weights, total, updates, spec.server_learning_rate)
    return Fitted(weights, total.loss / total.examples, Memory(pending=flush.pending))
