"""One round's way from the sites' training to the next global weights, for each strategy."""

import asyncio
import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from fedcore.analyses.training.strategies import fedbuff, robust
from fedcore.analyses.training.strategies.fedopt import Moments, adam_step, eventual_gain, momentum_step
from fedcore.analyses.training.strategies.robust import robustly
from fedcore.analyses.training.tasks import Train
from fedcore.analyses.training.update import Credit, averaged, in_proportion, stepped
from fedcore.core.errors import InputError
from fedcore.core.values import Value
from fedcore.models.classifier import Weights
from fedcore.protocol.federation import Federation, Pending
from fedcore.spec.experiment import ParticipationSpec
from fedcore.spec.train import ROBUST, TrainSpec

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
    credits: Iterator[Credit]  # none, unless they were asked for
    divisor: float = 1  # of the summed updates, in a plain mean


async def fit(fed: Federation, task: Train, memory: Memory, preferences: dict[str, float], credited: bool) -> Fitted:
    if task.spec.strategy == "fedbuff":
        return await _buffered(fed, task, memory, credited)
    fed = fed.sampled(preferences)
    if task.spec.strategy in ROBUST:
        return await _robustly(fed, task, memory)
    return await _by_the_mean(fed, task, memory, credited)


def check_enough_sites(spec: TrainSpec, participation: ParticipationSpec, trainers: int) -> None:
    fewest = min(participation.sample_size(trainers), participation.quorum or trainers)
    if spec.strategy in ROBUST and fewest < (needed := robust.sites_needed(spec.strategy, spec.faulty_sites)):
        raise InputError(
            f"To withstand {spec.faulty_sites} faulty, {spec.strategy} needs {needed} sites in every round, and a "
            f"round here may have {fewest}. Add sites, raise participation.quorum or fraction, or change the strategy."
        )


async def _by_the_mean(fed: Federation, task: Train, memory: Memory, credited: bool) -> Fitted:
    spec, before = task.spec, task.model.weights
    total, updates = await fed.itemise(FIT, task) if credited else (await fed.sum(FIT, task), None)
    if task.noise and task.noise.level == "site":  # a divisor that no site's data can change (McMahan et al. 2018)
        total = total.model_copy(update={"examples": len(fed.sites)})
    step = total.mean_change()
    gain: float | Weights = 1
    if optimiser := SERVER_OPTIMISERS.get(spec.strategy):
        step, moments = optimiser(memory.moments, step, spec.server_learning_rate, spec.server_momentum)
        memory = Memory(moments=moments)
        gain = eventual_gain(moments, spec.server_learning_rate, spec.server_momentum)
    shares = {site: update.examples for site, update in (updates or {}).items()}
    credits = in_proportion(before, updates or {}, shares, gain, whole=total.examples)
    return Fitted(stepped(before, step, total), total.loss / total.examples, memory, credits, total.examples)


async def _robustly(fed: Federation, task: Train, memory: Memory) -> Fitted:
    strategy, faulty, before = task.spec.strategy, task.spec.faulty_sites, task.model.weights
    updates = await fed.collect(FIT, task)
    total = await asyncio.to_thread(robust.combined, list(updates.values()), strategy, faulty)
    credits = robustly(before, updates, strategy, faulty)
    return Fitted(averaged(before, total), total.loss / total.examples, memory, credits)


async def _buffered(fed: Federation, task: Train, memory: Memory, credited: bool) -> Fitted:
    spec, before = task.spec, task.model.weights
    size = spec.buffer_size or math.ceil(len(fed.sampled().sites) / 2)
    flush = await fed.flush(FIT, task, memory.pending, fedbuff.weight_of, size, spec.staleness_cap, credited)
    total, staleness = flush.total, (await fed.attendance(FIT)).staleness
    weights = fedbuff.flushed(before, total, len(staleness), spec.server_learning_rate)
    shares = {site: fedbuff.discount(versions) for site, versions in staleness.items()}
    credits = in_proportion(before, flush.replies, shares, spec.server_learning_rate * fmean(shares.values()))
    return Fitted(weights, total.loss / total.examples, Memory(pending=flush.pending), credits)
