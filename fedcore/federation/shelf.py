"""For what a loop's state refers to but does not hold, as it is large and most passes leave it as it is.

No site can read the shelf, and it is cleared when the run ends.
"""

from collections.abc import Iterable
from typing import TypeVar

from fedcore.bus.blobs import Blobs, Parcel
from fedcore.bus.codec import decode
from fedcore.federation.records import encoded
from fedcore.values import Value

V = TypeVar("V", bound=Value)


class Shelf:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def put(self, name: str, value: Value) -> Parcel:
        """Each pass must use names of its own."""
        return await self._blobs.put(f"shelf-{name}", await encoded(value))

    async def get(self, kind: type[V], parcel: Parcel) -> V:
        return decode(kind, await self._blobs.get(parcel))

    async def drop(self, scopes: Iterable[str]) -> None:
        """Only once a state that no longer refers to them has been committed."""
        for scope in scopes:
            await self._blobs.drop(scope)
