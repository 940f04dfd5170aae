"""Encodes a reply as 64-bit fixed-point words, and applies masks to them. Sums wrap around, and are exact."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedcore.core.errors import FedcoreError
from fedcore.core.values import Array, Value
from fedcore.privacy.csprng import Keystream
from fedcore.protocol.sums import leaves, rebuilt

V = TypeVar("V", bound=Value)

UNIT = 2.0**24  # a float is rounded to a multiple of 1 / UNIT; an integer stays as it is
CHECK_WORDS = 2  # zeros at the end of each reply. Their sum is 0 again only if every mask has come off.
BLOCK = 2**13  # words. A block takes all of its masks at once, while it is in the processor's cache.


class Masked(Value):
    words: Array


class Mask(NamedTuple):
    seed: bytes
    is_added: bool


def count_words(zero: Value) -> int:
    return sum(leaf.size for _, leaf, _ in leaves(zero)) + CHECK_WORDS


def as_words(reply: Value, sites: int) -> np.ndarray:
    """Encodes a reply with room for a sum over `sites`. Leaves are sorted by path, so a dict's order is irrelevant."""
    words, start = np.zeros(count_words(reply), np.int64), 0
    for path, leaf, _ in sorted(leaves(reply), key=lambda found: found[0]):
        unit = UNIT if leaf.dtype.kind == "f" else 1
        if leaf.size and not float(np.abs(leaf).max()) < (limit := 2.0**63 / unit / sites * (1 - 1e-6)):
            raise FedcoreError(f"{path} holds a number beyond ±{limit:.3g}, for which a secure sum has no room.")
        scaled = np.rint(leaf * np.promote_types(leaf.dtype, np.float32).type(unit)) if unit > 1 else leaf
        words[start : (start := start + leaf.size)] = scaled.ravel()
    return words


def from_words(words: np.ndarray, zero: V) -> V:
    """Decodes a sum of words into a reply with the shapes and types of `zero`."""
    starts, start = {}, 0
    for path, leaf, _ in sorted(leaves(zero), key=lambda found: found[0]):
        starts[path], start = start, start + leaf.size

    def as_declared(path: str, declared: Any) -> Any:
        like = np.asarray(declared)
        own = words[starts[path] : starts[path] + like.size].reshape(like.shape)
        values = np.asarray(own / UNIT if like.dtype.kind == "f" else own, like.dtype)
        return values if isinstance(declared, np.ndarray) else values.item()

    return rebuilt(zero, as_declared)


def apply(masks: Iterable[Mask], words: np.ndarray) -> None:
    """Adds or subtracts each mask's keystream, in place."""
    streams = [(Keystream(mask.seed), np.add if mask.is_added else np.subtract) for mask in masks]
    for start in range(0, len(words), BLOCK):
        block = words[start : start + BLOCK]
        for stream, operation in streams:
            operation(block, stream.words(len(block)), out=block)
