"""Buffered asynchronous aggregation (Nguyen et al. 2022): every K updates, w += η·Σ s·Δ / K, s = 1/√(1 + staleness)."""

import math

from fedcore.analyses.training.update import Update, stepped
from fedcore.models.classifier import Weights


def discount(staleness: int) -> float:
    return 1 / math.sqrt(1 + staleness)


def weight_of(update: Update, staleness: int) -> float:
    """As in the paper, a site's size does not count, so this also undoes the update's own weighting."""
    return discount(staleness) / update.examples


def flushed(weights: Weights, total: Update, updates: int, server_rate: float) -> Weights:
    return stepped(weights, {name: change * (server_rate / updates) for name, change in total.change.items()}, total)
