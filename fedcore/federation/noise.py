"""The Gaussian mechanism on a reply's arrays. Its other numbers must not depend on what is to be hidden."""

import math
from typing import Any, TypeVar

import numpy as np
from pydantic import Field

from fedcore.federation.keystream import Keystream
from fedcore.federation.sums import leaves, rebuilt
from fedcore.spec.privacy import Level
from fedcore.values import Value

V = TypeVar("V", bound=Value)


class Noise(Value):
    level: Level
    multiplier: float = Field(gt=0, le=1e6)
    bound: float = Field(ge=1e-6, le=1e12)  # on the length of one record's part in a sum, or of one site's

    @property
    def deviation(self) -> float:
        return self.multiplier * self.bound


def length_of(reply: Value) -> float:
    return math.sqrt(sum(np.square(leaf, dtype=float).sum() for _, leaf, _ in leaves(reply) if leaf.ndim))


def clipped(reply: V, bound: float) -> V:
    factor = bound / max(bound, length_of(reply))
    return rebuilt(reply, lambda _, leaf: np.asarray(factor * leaf) if isinstance(leaf, np.ndarray) else leaf)


def noised(reply: V, deviation: float) -> V:
    random = Keystream()

    def with_noise(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        assert leaf.dtype.kind == "f", "a task with noise declares floats"
        return np.asarray(leaf + deviation * random.normal(leaf.size).reshape(leaf.shape), leaf.dtype)

    return rebuilt(reply, with_noise)
