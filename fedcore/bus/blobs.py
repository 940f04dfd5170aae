"""Content-addressed storage for values of any size, on a broker whose messages hold 1 MiB.

Each chunk has its own subject. nats-py's ObjectStore is unsuitable: its reads take quadratic time and create consumers,
which sites may not do, and one site's write could erase another's object.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import Field

from fedcore.bus.codec import Buffer, Encoded, MalformedError, digest_of
from fedcore.bus.connection import ForbiddenError
from fedcore.bus.jetstream import BULKY, JetStream
from fedcore.core.aio import stop
from fedcore.core.values import Value

CHUNK = 2**20 - 4096
INLINE = 4096  # a body up to this size is inlined in its BlobRef

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Scope = Annotated[str, Field(pattern=r"^[\w-]+(\.[\w-]+)*$")]


class BlobRef(Value):
    """A small reference to a stored value."""

    scope: Scope  # the key of the step that owns the blobs
    body: bytes | Digest  # the body itself if it is small, and otherwise the digest of its blob
    sizes: dict[Digest, Annotated[int, Field(ge=0)]]  # each blob's size in bytes

    @property
    def size(self) -> int:
        return sum(self.sizes.values()) + len(self.body)

    @classmethod
    def of(cls, scope: str, encoded: Encoded, inline: int = INLINE) -> Self:
        """Returns the reference that `encoded` has once it is stored."""
        sizes = {digest: len(content) for digest, content in encoded.buffers.items()}
        if len(encoded.body) <= inline:
            return cls(scope=scope, body=bytes(encoded.body), sizes=sizes)
        digest = encoded.digest
        return cls(scope=scope, body=digest, sizes=sizes | {digest: len(encoded.body)})


class DamagedError(MalformedError):
    """A blob is corrupt or incomplete. Sending it again may help."""


class BlobMissingError(DamagedError):
    """A chunk is missing, because its step has closed or its sender never finished."""


class Blobs:
    """The blobs under one subject prefix of one stream."""

    def __init__(self, js: JetStream, stream: str, prefix: str, may_ask_leader: bool = True) -> None:
        """With `may_ask_leader`, a chunk that a direct get misses is read from the stream's leader. Sites may not."""
        self._js, self._stream, self._prefix, self._may_ask_leader = js, stream, prefix, may_ask_leader

    async def put(self, scope: str, encoded: Encoded, inline: int = INLINE) -> BlobRef:
        ref = BlobRef.of(scope, encoded, inline)
        blobs = {**encoded.buffers, **({} if isinstance(ref.body, bytes) else {ref.body: encoded.body})}

        async def send(digest: str, start: int) -> None:
            chunk = bytes(blobs[digest][start : start + CHUNK])
            await self._js.put(self._subject(scope, digest, start), chunk, after=0)

        await self._each_chunk(ref.sizes.items(), send)
        return ref

    async def get(self, ref: BlobRef, cached: Mapping[str, Buffer] | None = None) -> Encoded:
        """Fetches a value and checks each blob against its digest. Blobs that are `cached` are not fetched."""
        known = {digest: cached[digest] for digest in ref.sizes if cached and digest in cached}
        fetched = {digest: bytearray(size) for digest, size in ref.sizes.items() if digest not in known}
        outstanding = {digest: len(content) for digest, content in fetched.items()}

        async def fetch(digest: str, start: int) -> None:
            subject, size = self._subject(ref.scope, digest, start), min(CHUNK, ref.sizes[digest] - start)
            try:
                chunk = await self._js.peek(self._stream, subject, is_bulky=size > BULKY)
            except ForbiddenError:  # the run has ended, or this broker node has not granted the site access yet
                chunk = None
            if chunk is None and self._may_ask_leader and (stored := await self._js.last(self._stream, subject)):
                chunk = stored.content
            if chunk is None or len(chunk) != size:
                raise BlobMissingError(f"Part of blob {digest[:12]} is missing.")
            fetched[digest][start : start + CHUNK] = chunk
            outstanding[digest] -= size
            if not outstanding[digest]:
                await _verify(fetched[digest], digest)  # while the next ones arrive

        for digest in (digest for digest, size in outstanding.items() if not size):
            await _verify(b"", digest)
        await self._each_chunk(list(outstanding.items()), fetch)
        blobs: dict[str, Buffer] = {**known, **fetched}
        return Encoded(ref.body if isinstance(ref.body, bytes) else blobs.pop(ref.body, b""), blobs)

    async def drop(self, scope: str, through: int | None = None) -> None:
        """Deletes a scope's blobs, except those stored after the sequence `through`. A final ">" matches subscopes."""
        await self._js.purge(self._stream, f"{self._prefix}.*.*.{scope}", through)

    def _subject(self, scope: str, digest: str, start: int) -> str:
        return f"{self._prefix}.{digest}.{start // CHUNK}.{scope}"

    async def _each_chunk(
        self, sizes: Iterable[tuple[str, int]], transfer: Callable[[str, int], Coroutine[Any, Any, None]]
    ) -> None:
        """Transfers chunks concurrently on a fast link, and one at a time on a slow one, so that pings get through."""
        transfers: set[asyncio.Task[None]] = set()

        async def until_fewer_than(limit: int) -> None:
            while len(transfers) >= limit:
                for ended in (await asyncio.wait(transfers, return_when=asyncio.FIRST_COMPLETED))[0]:
                    transfers.remove(ended)
                    ended.result()

        try:
            for digest, size in sizes:
                for start in range(0, size, CHUNK):
                    await until_fewer_than(self._js.connection.bulky.at_once)
                    transfers.add(asyncio.create_task(transfer(digest, start)))
            await until_fewer_than(1)
        finally:
            await stop(*transfers)


async def _verify(content: Buffer, digest: str) -> None:
    if digest != (await asyncio.to_thread(digest_of, content) if len(content) > CHUNK else digest_of(content)):
        raise DamagedError(f"Blob {digest[:12]} does not match its digest.")
