"""Buffered asynchronous aggregation (Nguyen et al. 2022): every K updates, w += η·Σ s·Δ / K, s = 1/√(1 + staleness)."""

import math
from statistics import fmean

from fedcore.analyses.training.strategies.base import FIT, Round, Step, Strategy, StrategyState
from fedcore.analyses.training.update import Update, in_proportion, stepped
from fedcore.models.classifier import Weights
from fedcore.protocol.federation import Federation
from fedcore.spec.train import BUILT_IN_NEEDS


class FedBuff(Strategy):
    needs = BUILT_IN_NEEDS["fedbuff"]

    async def step(self, fed: Federation, round: Round) -> Step:
        spec, before, rate = round.spec, round.weights, round.spec.server_learning_rate
        size = spec.buffer_size or math.ceil(len(fed.sampled().sites) / 2)
        flush = await fed.flush(
            FIT, round.task, round.state.pending, weight_of, size, spec.staleness_cap, round.tracks_contributions
        )
        total, staleness = flush.total, (await fed.participation(FIT)).staleness
        weights = flushed(before, total, len(staleness), rate)
        shares = {site: discount(versions) for site, versions in staleness.items()}
        contributions = in_proportion(before, flush.replies, shares, rate * fmean(shares.values()))
        return Step(weights, total.loss / total.examples, StrategyState(pending=flush.pending), contributions)


def discount(staleness: int) -> float:
    return 1 / math.sqrt(1 + staleness)


def weight_of(update: Update, staleness: int) -> float:
    """As in the paper, a site's size does not count, so this also undoes the update's own weighting."""
    return discount(staleness) / update.examples


def flushed(weights: Weights, total: Update, updates: int, server_rate: float) -> Weights:
    return stepped(weights, {name: delta * (server_rate / updates) for name, delta in total.change.items()}, total)
