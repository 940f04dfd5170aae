"""What a task sees of the site that it runs at."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from fedcore.data.dataset import Dataset
from fedcore.data.manifest import Progress
from fedcore.federation.board import Board
from fedcore.federation.cache import Cache
from fedcore.federation.state import State

T = TypeVar("T")
PoolPrecision = Literal["bfloat16", "float32"]


class Pool(NamedTuple):
    board: Board
    precision: PoolPrecision  # of the worker too, which would not find the replicas' results under another


@dataclass(frozen=True)
class Site:
    name: str
    data: Dataset
    cache: Cache
    random: np.random.Generator  # from the seed, the site and the step
    progress: Progress
    memory: dict[str, Any]
    state: State
    pool: Pool | None = None
    gallery: Path | None = None  # for a page of pictures that may not leave. It outlasts the run.

    @property
    def precision(self) -> PoolPrecision | None:
        """Of the foundation models. None is the quickest that this machine has."""
        return self.pool.precision if self.pool else None

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        """Saves later tasks of the run the work. A restart forgets it, so `compute` must give the same again."""
        if key not in self.memory:
            self.memory[key] = compute()
        return self.memory[key]


def seeded(seed: int, *names: str) -> np.random.Generator:
    return np.random.default_rng([seed, int.from_bytes(hashlib.sha256(repr(names).encode()).digest())])
