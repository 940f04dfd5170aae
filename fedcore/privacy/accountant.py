"""Privacy accounting, with Opacus's Rényi DP accountant (Mironov 2017; Mironov, Talwar and Zhang 2019)."""

import logging
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from fedcore.spec.privacy import Spend

# Rényi orders: Opacus's defaults, with lower ones for a huge ε and higher ones for a tiny one.
ORDERS = [1.02, 1.05, *(1 + tenths / 10 for tenths in range(1, 100)), *range(12, 64), 128, 256, 512]


def merged(spends: Iterable[Spend]) -> list[Spend]:
    """Adds up the steps of the spends that have the same noise multiplier and sample rate."""
    steps = Counter[tuple[float, float]]()
    for spend in spends:
        steps[spend.noise_multiplier, spend.sample_rate] += spend.steps
    return [Spend(noise_multiplier=noise, sample_rate=rate, steps=count) for (noise, rate), count in steps.items()]


def epsilon_of(spends: Iterable[Spend], delta: float) -> float:
    """Returns the ε of all the spends together, at this δ."""
    if not (distinct := merged(spends)):
        return 0.0
    divergences = sum(spend.steps * _rdp_of_one_step(spend.noise_multiplier, spend.sample_rate) for spend in distinct)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Opacus warns if the best order is the first or the last. The bound holds.
        return max(0.0, float(_accountant().get_privacy_spent(orders=ORDERS, rdp=divergences, delta=delta)[0]))


@lru_cache(4096)
def _rdp_of_one_step(noise_multiplier: float, sample_rate: float) -> np.ndarray:
    return _accountant().compute_rdp(q=sample_rate, noise_multiplier=noise_multiplier, steps=1, orders=ORDERS)


def _accountant() -> Any:
    logging.root.addHandler(placeholder := logging.NullHandler())  # or importing Opacus would turn on every log
    try:
        from opacus.accountants.analysis import rdp
    finally:
        logging.root.removeHandler(placeholder)
    return rdp
