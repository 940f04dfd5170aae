"""Checks replies against the shapes and bounds that their task declared, and adds them up one at a time.

A reply is a tree of values, lists and dicts whose leaves are numbers and arrays.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import numpy as np

from fedcore.bus.codec import MalformedError
from fedcore.core.values import Array, Value

V = TypeVar("V", bound=Value)


@dataclass(frozen=True)
class Bounds:
    """Annotates a field of a reply with the range outside which the hub rejects the reply.

    Args:
        low: The lowest value that one site may send.
        high: The highest.
        are_groups: Whether each number counts the examples behind some of the reply's figures. See `GROUPS`.

    Example:
        >>> class Scores(Value):
        ...     mean: Annotated[Array, Bounds(0, 1)]
    """

    low: float = -math.inf
    high: float = math.inf
    are_groups: bool = False


ANY = Bounds()
GROUPS = Bounds(low=0, are_groups=True)
"""Annotates counts of examples. A site refuses to send a reply in which one is above 0 and below `site.least_group`.

Example:
    >>> class Bands(Value):
    ...     examples: Annotated[Array, GROUPS]
"""


class Counts(Value):
    counts: Annotated[Array, Bounds(0, 10**7)]


def check(reply: V, zero: V) -> None:
    """Raises MalformedError unless a reply has the shapes and types of `zero`, and is finite and within bounds."""
    declared = {path: leaf for path, leaf, _ in leaves(zero)}
    for path, leaf, bounds in leaves(reply):
        if (expected := declared.pop(path, None)) is None:
            raise MalformedError(f"{path:.80} was not asked for.")
        if (leaf.shape, leaf.dtype) != (expected.shape, expected.dtype):
            raise MalformedError(f"{path} is {leaf.dtype} {leaf.shape}, not {expected.dtype} {expected.shape}.")
        if not np.isfinite(leaf).all():
            raise MalformedError(f"{path} holds NaN or infinity.")
        if bounds != ANY and ((leaf < bounds.low) | (leaf > bounds.high)).any():
            raise MalformedError(f"{path} lies outside [{bounds.low}, {bounds.high}].")
    if declared:
        raise MalformedError(f"{next(iter(declared))} is absent.")


def smallest_group(reply: Value) -> float:
    """The smallest count above 0 in the fields marked `GROUPS`, or infinity if there is none."""
    groups = (leaf[leaf > 0] for _, leaf, bounds in leaves(reply) if bounds.are_groups)
    return min((sizes.min() for sizes in groups if sizes.size), default=math.inf)


def size_of(zero: Value) -> int:
    """An upper bound on the encoded size of a reply of the same shape."""
    return sum(leaf.nbytes + len(path) + 256 for path, leaf, _ in leaves(zero))


class Sum(Generic[V]):
    """A running sum, kept in 64 bits and rounded once. Order affects the last bit, so add sites in name order."""

    def __init__(self, zero: V) -> None:
        self._zero = zero
        self._totals = {
            path: np.zeros(leaf.shape, np.float64 if leaf.dtype.kind == "f" else np.int64)
            for path, leaf, _ in leaves(zero)
        }

    def add(self, reply: V, weight: float | None = None) -> None:
        """Adds a reply. It can have a `weight` only if all of its numbers are floats."""
        for path, leaf, _ in leaves(reply):
            self._totals[path] += leaf if weight is None else np.float64(weight) * leaf

    def total(self) -> V:
        def as_declared(path: str, leaf: Any) -> Any:
            total = self._totals[path]
            return total.astype(leaf.dtype) if isinstance(leaf, np.ndarray) else total.item()

        return rebuilt(self._zero, as_declared)


def added(zero: V, replies: Iterable[V]) -> V:
    running = Sum(zero)
    for reply in replies:
        running.add(reply)
    return running.total()


def leaves(node: Any, path: str = "reply", bounds: Bounds = ANY) -> Iterator[tuple[str, np.ndarray, Bounds]]:
    """Yields each number or array in a reply, with its path and its bounds."""
    if isinstance(node, Value):
        for name, field in type(node).model_fields.items():
            own = next((note for note in field.metadata if isinstance(note, Bounds)), bounds)
            yield from leaves(getattr(node, name), f"{path}.{name}", own)
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from leaves(child, f"{path}[{key!r}]", bounds)
    elif not isinstance(node, str | bytes | tuple | None):
        yield path, np.asarray(node), bounds


def rebuilt(node: Any, leaf: Callable[[str, Any], Any], path: str = "reply") -> Any:
    """A copy of a reply in which `leaf(path, value)` replaces each leaf."""
    if isinstance(node, Value):
        return type(node)(**{name: rebuilt(child, leaf, f"{path}.{name}") for name, child in node})
    if isinstance(node, dict):
        return {key: rebuilt(child, leaf, f"{path}[{key!r}]") for key, child in node.items()}
    if isinstance(node, list):
        return [rebuilt(child, leaf, f"{path}[{index}]") for index, child in enumerate(node)]
    return None if node is None else leaf(path, node)
