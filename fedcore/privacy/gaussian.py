"""The Gaussian mechanism on a reply's arrays. Its scalars get no noise, so they must not depend on private data."""

import math
from typing import Any, TypeVar

import numpy as np

from fedcore.core.values import Value
from fedcore.privacy.csprng import Keystream
from fedcore.protocol.sums import rebuilt

V = TypeVar("V", bound=Value)


def l2_norm(reply: Value) -> float:
    """The L2 norm of a reply's arrays together. An array of no dimensions counts, and a plain number does not."""
    squares = []

    def measure(_: str, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            squares.append(np.square(leaf, dtype=float).sum())
        return leaf

    rebuilt(reply, measure)
    return math.sqrt(sum(squares))


def clipped(reply: V, clip_norm: float) -> V:
    """Scales a reply's arrays down, so that their L2 norm is at most `clip_norm`."""
    factor = clip_norm / max(clip_norm, l2_norm(reply))
    return rebuilt(reply, lambda _, leaf: np.asarray(factor * leaf) if isinstance(leaf, np.ndarray) else leaf)


def noised(reply: V, std: float) -> V:
    """Adds Gaussian noise with this standard deviation to every element of a reply's arrays."""
    random = Keystream()

    def with_noise(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        assert leaf.dtype.kind == "f", "a task with noise declares floats"
        return np.asarray(leaf + std * random.normal(leaf.size).reshape(leaf.shape), leaf.dtype)

    return rebuilt(reply, with_noise)
