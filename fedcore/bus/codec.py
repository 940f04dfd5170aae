"""Values as bytes: msgpack with a protocol version, and arrays as raw little-endian buffers.

A large array stays out of the body, which names it by digest. So it is hashed and sent without being copied into a
message first, and a receiver that already has it need not fetch it.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import msgpack
import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from fedcore.errors import FedcoreError

PROTOCOL = 1
ARRAY = 1  # msgpack extension code
LARGE = 256 * 1024
DTYPES = frozenset(np.dtype(code).newbyteorder("<").str for code in "?bBhHiIqQefd")

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview


class MalformedError(FedcoreError):
    """What arrived is not what its type or its digest says."""


class ProtocolError(MalformedError):
    """It comes from another version of fedcore."""


@dataclass(frozen=True)
class Encoded:
    body: Buffer
    buffers: Mapping[str, Buffer] = field(default_factory=dict)  # by digest

    @property
    def digest(self) -> str:
        """Covers the buffers too, as the body names them."""
        return digest_of(self.body)

    @property
    def size(self) -> int:
        return len(self.body) + sum(map(len, self.buffers.values()))


def digest_of(content: Buffer) -> str:
    return hashlib.sha256(content).hexdigest()


def encode(value: object, large: float = LARGE) -> Encoded:
    buffers: dict[str, Buffer] = {}

    def plain(item: object) -> object:
        if isinstance(item, BaseModel):
            return dict(item)
        if isinstance(item, np.generic):
            return item.item()
        if not isinstance(item, np.ndarray) or (dtype := item.dtype.newbyteorder("<")).str not in DTYPES:
            raise TypeError(f"{type(item).__name__} {getattr(item, 'dtype', '')} cannot be sent")
        content = np.ascontiguousarray(item, dtype).reshape(-1).view(np.uint8).data
        if len(content) < large:
            return msgpack.ExtType(ARRAY, msgpack.packb([dtype.str, item.shape, content]))
        digest = digest_of(content)
        buffers[digest] = content
        return msgpack.ExtType(ARRAY, msgpack.packb([dtype.str, item.shape, digest]))

    return Encoded(msgpack.packb([PROTOCOL, value], default=plain), buffers)


def decode(kind: type[T], encoded: Encoded) -> T:
    """Arrays are read-only views of what arrived."""

    def array(code: int, packed: bytes) -> np.ndarray:
        dtype, shape, content = msgpack.unpackb(packed)
        if code != ARRAY or dtype not in DTYPES or not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError("an array of unknown type or shape")
        content = encoded.buffers[content] if isinstance(content, str) else content
        if len(content) != math.prod(shape) * np.dtype(dtype).itemsize:
            raise ValueError(f"{len(content)} bytes for an array of shape {shape}")
        return np.frombuffer(memoryview(content).toreadonly(), dtype).reshape(shape)

    try:
        protocol, content = msgpack.unpackb(encoded.body, ext_hook=array)
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise MalformedError(f"The message is malformed: {error!r}.") from None
    if protocol != PROTOCOL:
        raise ProtocolError(f"The message is of protocol {protocol!r:.20}, not {PROTOCOL}. Use one version of fedcore.")
    try:
        return _adapter(kind).validate_python(content)  # type: ignore[arg-type]
    except ValidationError as error:
        fault = error.errors()[0]
        raise MalformedError(f"The message is malformed at {fault['loc']!r:.80}: {fault['msg']}.") from None


def pack(value: object) -> bytes:
    """One self-contained string of bytes, arrays included."""
    return bytes(encode(value, large=math.inf).body)


def unpack(kind: type[T], content: bytes) -> T:
    return decode(kind, Encoded(content))


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
