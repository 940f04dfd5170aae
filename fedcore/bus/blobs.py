"""Values of any size through a broker whose messages hold 1 MiB: one subject for each chunk, named by digest.

nats-py's ObjectStore does not fit. Its reads take quadratic time and make consumers, which sites may not do, and one
site's write could erase another's object.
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
INLINE = 4096  # a body up to this size rides in the parcel itself

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Scope = Annotated[str, Field(pattern=r"^[\w-]+(\.[\w-]+)*$")]


class BlobRef(Value):
    """A small reference to a stored value."""

    scope: Scope  # the key of the step that owns the blobs
    body: bytes | Digest
    sizes: dict[Digest, Annotated[int, Field(ge=0)]]

    @property
    def size(self) -> int:
        return sum(self.sizes.values()) + len(self.body)

    @classmethod
    def of(cls, scope: str, encoded: Encoded, inline: int = INLINE) -> Self:
        """The reference that `encoded` has once it is stored."""
        sizes = {digest: len(content) for digest, content in encoded.buffers.items()}
        if len(encoded.body) <= inline:
            return cls(scope=scope, body=bytes(encoded.body), sizes=sizes)
        digest = encoded.digest
        return cls(scope=scope, body=digest, sizes=sizes | {digest: len(encoded.body)})


class DamagedError(MalformedError):
    """Sending it again may help."""


class BlobMissingError(DamagedError):
    """Its step has closed, or its sender never finished."""


class Blobs:
    def __init__(self, link: JetStream, stream: str, prefix: str, may_ask_leader: bool = True) -> None:
        self._link, self._stream, self._prefix, self._may_ask_leader = link, stream, prefix, may_ask_leader

    async def put(self, scope: str, encoded: Encoded, inline: int = INLINE) -> BlobRef:
        parcel = BlobRef.of(scope, encoded, inline)
        blobs = {**encoded.buffers, **({} if isinstance(parcel.body, bytes) else {parcel.body: encoded.body})}

        async def send(digest: str, start: int) -> None:
            chunk = bytes(blobs[digest][start : start + CHUNK])
            await self._link.put(self._subject(scope, digest, start), chunk, after=0)

        await self._each_chunk(parcel.sizes.items(), send)
        return parcel

    async def get(self, parcel: BlobRef, at_hand: Mapping[str, Buffer] | None = None) -> Encoded:
        """Every blob is checked against its digest. Those `at_hand` are not fetched."""
        known = {digest: at_hand[digest] for digest in parcel.sizes if at_hand and digest in at_hand}
        fetched = {digest: bytearray(size) for digest, size in parcel.sizes.items() if digest not in known}
        outstanding = {digest: len(content) for digest, content in fetched.items()}

        async def fetch(digest: str, start: int) -> None:
            subject, size = self._subject(parcel.scope, digest, start), min(CHUNK, parcel.sizes[digest] - start)
            try:
                chunk = await self._link.peek(self._stream, subject, is_bulky=size > BULKY)
            except ForbiddenError:  # the run has ended, or this node of the broker has not let the site in on it yet
                chunk = None
            if chunk is None and self._may_ask_leader and (stored := await self._link.last(self._stream, subject)):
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
        return Encoded(parcel.body if isinstance(parcel.body, bytes) else blobs.pop(parcel.body, b""), blobs)

    async def drop(self, scope: str, through: int | None = None) -> None:
        """`scope` may end in ">" for every scope below it. What was stored after the sequence `through` stays."""
        await self._link.purge(self._stream, f"{self._prefix}.*.*.{scope}", through)

    def _subject(self, scope: str, digest: str, start: int) -> str:
        return f"{self._prefix}.{digest}.{start // CHUNK}.{scope}"

    async def _each_chunk(
        self, sizes: Iterable[tuple[str, int]], move: Callable[[str, int], Coroutine[Any, Any, None]]
    ) -> None:
        """Several at once on a quick link, and one at a time on a slow one, so that pings still get through."""
        moving: set[asyncio.Task[None]] = set()

        async def until_fewer_than(limit: int) -> None:
            while len(moving) >= limit:
                for ended in (await asyncio.wait(moving, return_when=asyncio.FIRST_COMPLETED))[0]:
                    moving.remove(ended)
                    ended.result()

        try:
            for digest, size in sizes:
                for start in range(0, size, CHUNK):
                    await until_fewer_than(self._link.connection.bulky.at_once)
                    moving.add(asyncio.create_task(move(digest, start)))
            await until_fewer_than(1)
        finally:
            await stop(*moving)


async def _verify(content: Buffer, digest: str) -> None:
    if digest != (await asyncio.to_thread(digest_of, content) if len(content) > CHUNK else digest_of(content)):
        raise DamagedError(f"Blob {digest[:12]} does not match its digest.")
