"""Serialisation of values: versioned msgpack, with arrays as raw little-endian buffers.

A large array stays out of the body, which names it by digest. So it is hashed and sent without being copied into a
message first, and a receiver that already has it need not fetch it.
"""

import asyncio
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import msgpack
from pydantic import BaseModel, TypeAdapter, ValidationError

from fedcore.core.errors import FedcoreError
from fedcore.core.values import as_sent

FORMAT = 1
ARRAY = 1  # msgpack extension code
LARGE = 256 * 1024  # bytes, from which an array stays out of the body
LISTS, MAPS = {*range(0x90, 0xA0), 0xDC, 0xDD}, {*range(0x80, 0x90), 0xDE, 0xDF}  # their first bytes in msgpack
MAX_AXES = 32
MAX_FAULTS = 1000  # validation errors in one message. Listing more would cost too much, so they are only counted.
DTYPES = frozenset({"|b1", "|i1", "|u1", *(f"<{kind}{size}" for kind in "iuf" for size in (2, 4, 8))})
T = TypeVar("T")
Buffer = bytes | bytearray | memoryview


class MalformedError(FedcoreError):
    """A message does not match its type or its digest."""


class ProtocolError(MalformedError):
    """A message comes from an incompatible version of fedcore."""


@dataclass(frozen=True)
class Encoded:
    """A serialised value: its msgpack body, and the large arrays that the body refers to."""

    body: Buffer
    buffers: Mapping[str, Buffer] = field(default_factory=dict)  # by digest

    @property
    def digest(self) -> str:
        """The digest of the body. It covers the buffers too, as the body names them by their digests."""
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
            return as_sent(item)
        import numpy as np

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

    return Encoded(msgpack.packb([FORMAT, value], default=plain), buffers)


def decode(kind: type[T], encoded: Encoded, max_items: int | None = None) -> T:
    """Parses and validates a value. Its arrays are read-only views of the received bytes.

    Pass `max_items` for a message from another party: an empty list takes one byte to send and sixty in memory.
    """

    def array(code: int, packed: bytes) -> object:
        import numpy as np

        if max_items:
            _check_count(packed, MAX_AXES + 4)
        dtype, shape, content = msgpack.unpackb(packed)
        if code != ARRAY or dtype not in DTYPES or not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError("an array of unknown type or shape")
        content = encoded.buffers[content] if isinstance(content, str) else content
        if len(content) != math.prod(shape) * np.dtype(dtype).itemsize:
            raise ValueError(f"{len(content)} bytes for an array of shape {shape}")
        return np.frombuffer(memoryview(content).toreadonly(), dtype).reshape(shape)

    try:
        if max_items:
            _check_count(encoded.body, max_items)
        version, content = msgpack.unpackb(encoded.body, ext_hook=array)
    except (ValueError, TypeError, LookupError, OverflowError, msgpack.UnpackException) as error:
        raise MalformedError(f"The message is malformed: {error!r:.200}.") from None
    if version != FORMAT:
        raise ProtocolError(f"The message is of format {version!r:.20}, not {FORMAT}. Use one version of fedcore.")
    try:
        return _adapter(kind).validate_python(content)  # type: ignore[arg-type]
    except ValidationError as error:
        if error.error_count() > MAX_FAULTS:
            raise MalformedError(f"The message is malformed in {error.error_count():,} places.") from None
        fault = error.errors()[0]
        raise MalformedError(f"The message is malformed at {fault['loc']!r:.80}: {fault['msg']}.") from None


def pack(value: object) -> bytes:
    """Serialises a value into one self-contained byte string, arrays included."""
    return bytes(encode(value, large=math.inf).body)


def unpack(kind: type[T], content: bytes, max_items: int | None = None) -> T:
    return decode(kind, Encoded(content), max_items)


async def encoded(value: object) -> Encoded:
    """Encodes in a thread, as hashing a large model on the event loop would let the lease expire."""
    return await asyncio.to_thread(encode, value)


def _check_count(content: Buffer, limit: int) -> None:
    """Counts the items before any is built. msgpack's own limits apply to each list, and lists can be nested."""
    reader, read, declared = msgpack.Unpacker(max_buffer_size=max(1, len(content))), 0, 1
    reader.feed(content)
    while read < declared:
        if (first := content[reader.tell()]) in LISTS:
            declared += reader.read_array_header()
        elif first in MAPS:
            declared += 2 * reader.read_map_header()
        else:
            reader.skip()
        if declared > limit:
            raise ValueError("it has too many parts")
        read += 1


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
