"""Values of any size through a broker whose messages hold 1 MiB: one subject for each chunk, named by digest.

nats-py's ObjectStore does not fit. Its reads take quadratic time and make consumers, which sites may not do, and one
site's write could erase another's object.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Annotated

from pydantic import Field

from fedcore.bus.codec import Buffer, Encoded, MalformedError, digest_of
from fedcore.bus.link import Link
from fedcore.bus.values import Value

CHUNK = 2**20 - 4096
IN_FLIGHT = 8
INLINE = 4096  # a body up to this size rides in the parcel itself

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Parcel(Value):
    """A small reference to a stored value."""

    scope: Annotated[str, Field(pattern=r"^[\w-]+(\.[\w-]+)*$")]  # the key of the step that owns the blobs
    body: bytes | Digest
    sizes: dict[Digest, Annotated[int, Field(ge=0)]]


class BlobMissingError(MalformedError):
    """Its step has closed, or its sender never finished."""


class Blobs:
    def __init__(self, link: Link, stream: str, prefix: str) -> None:
        self._link, self._stream, self._prefix = link, stream, prefix

    async def put(self, scope: str, encoded: Encoded) -> Parcel:
        inline = len(encoded.body) <= INLINE
        blobs = {**encoded.buffers, **({} if inline else {encoded.digest: encoded.body})}
        sizes = {digest: len(content) for digest, content in blobs.items()}

        async def send(digest: str, start: int) -> None:
            chunk = bytes(blobs[digest][start : start + CHUNK])
            await self._link.put(self._subject(scope, digest, start), chunk, after=0)

        await _each_chunk(sizes.items(), send)
        return Parcel(scope=scope, body=bytes(encoded.body) if inline else encoded.digest, sizes=sizes)

    async def get(self, parcel: Parcel, at_hand: Mapping[str, Buffer] | None = None) -> Encoded:
        """Every blob is checked against its digest. Those `at_hand` are not fetched."""
        known = {digest: at_hand[digest] for digest in parcel.sizes if at_hand and digest in at_hand}
        fetched = {digest: bytearray(size) for digest, size in parcel.sizes.items() if digest not in known}

        async def fetch(digest: str, start: int) -> None:
            stored = await self._link.last(self._stream, self._subject(parcel.scope, digest, start))
            if stored is None or len(stored.content) != min(CHUNK, parcel.sizes[digest] - start):
                raise BlobMissingError(f"Part of blob {digest[:12]} is missing.")
            fetched[digest][start : start + CHUNK] = stored.content

        await _each_chunk([(digest, len(content)) for digest, content in fetched.items()], fetch)
        for digest, content in fetched.items():
            if digest_of(content) != digest:
                raise MalformedError(f"Blob {digest[:12]} does not match its digest.")
        blobs: dict[str, Buffer] = {**known, **fetched}
        return Encoded(parcel.body if isinstance(parcel.body, bytes) else blobs.pop(parcel.body, b""), blobs)

    async def drop(self, scope: str) -> None:
        """`scope` may end in ".>" for every scope below it."""
        await self._link.purge(self._stream, f"{self._prefix}.*.*.{scope}")

    def _subject(self, scope: str, digest: str, start: int) -> str:
        return f"{self._prefix}.{digest}.{start // CHUNK}.{scope}"


async def _each_chunk(sizes: Iterable[tuple[str, int]], move: Callable[[str, int], Awaitable[None]]) -> None:
    chunks = ((digest, start) for digest, size in sizes for start in range(0, size, CHUNK))

    async def lane() -> None:
        for digest, start in chunks:
            await move(digest, start)

    try:
        async with asyncio.TaskGroup() as lanes:
            for _ in range(IN_FLIGHT):
                lanes.create_task(lane())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
