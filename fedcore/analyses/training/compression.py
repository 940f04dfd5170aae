"""Quantisation of a model delta: blocks that are each scaled to [-1, 1], rounded, and Huffman-coded.

What a site's rounding to 8 bits drops is added to its next delta (error feedback: Karimireddy et al. 2019).
"""

import zlib
from collections.abc import Iterator
from typing import Self

import numpy as np

from fedcore.bus.codec import MalformedError
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Weights
from fedcore.protocol.site import staged
from fedcore.spec.train import Compression

BLOCK = 4096
LARGEST = {"float16": 1, "int8": 127}


class Compressed(Value):
    scales: Array  # (blocks,). No block spans two tensors, as their deltas differ in scale.
    codes: Array  # bytes

    @classmethod
    def of(cls, delta: Weights, how: Compression) -> Self:
        scales, codes = [], []
        for block in _blocks(delta):
            scales.append(scale := np.float32(np.abs(block).max() / LARGEST[how]))
            scaled = block / (scale or 1)
            codes.append((np.rint(scaled).clip(-127, 127) if how == "int8" else scaled).astype(_as_sent(how)))
        coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # there are no repeats worth looking for
        coded = coder.compress(np.concatenate(codes).data) + coder.flush()
        return cls(scales=np.array(scales, np.float32), codes=np.frombuffer(coded, np.uint8))

    def expanded(self, like: Weights, how: Compression) -> Weights:
        """Dequantises into the shapes of `like`. It decompresses no more bytes than those shapes can hold."""
        delta = {name: np.empty(array.shape, array.dtype) for name, array in like.items()}
        blocks, size = list(_blocks(delta)), sum(array.size for array in like.values()) * _as_sent(how).itemsize
        try:
            codes = zlib.decompressobj().decompress(self.codes.tobytes(), size + 1)
        except zlib.error:
            codes = b""
        if len(codes) != size or self.scales.shape != (len(blocks),):
            raise MalformedError("Its compressed update does not fit the model.")
        numbers, start = np.frombuffer(codes, _as_sent(how)), 0
        with np.errstate(all="ignore"):  # what is not finite is rejected next
            for block, scale in zip(blocks, self.scales.astype(np.float32), strict=True):
                block[:] = scale * numbers[start : (start := start + len(block))]
        return delta


@staged("Dropped")
class Residual(Value):
    """The quantisation error of a site's last update, weighted as its delta is."""

    change: Weights


def _blocks(weights: Weights) -> Iterator[np.ndarray]:
    """Views of the blocks, in the order of the tensors' names."""
    for _, array in sorted(weights.items()):
        flat = array.reshape(-1)
        yield from (flat[start : start + BLOCK] for start in range(0, len(flat), BLOCK))


def _as_sent(how: Compression) -> np.dtype:
    return np.dtype(how).newbyteorder("<")
