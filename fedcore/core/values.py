"""`Value`, the base of everything that is sent or journalled, and `Array`, the type of its array fields."""

from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

if TYPE_CHECKING:
    from numpy import ndarray as Array  # noqa: F401
else:

    def __getattr__(name: str) -> type:
        """Imports numpy only once `Array` is used, so that a command such as `fedcore status` starts quickly."""
        if name != "Array":
            raise AttributeError(name)
        from numpy import ndarray

        return ndarray


Json = dict[str, Any]
Jpeg = Annotated[bytes, Field(max_length=2**16)]  # a thumbnail in a message


class Value(BaseModel):
    """An immutable, typed record that can be sent between a hub and a site, and stored in the journal.

    It is a pydantic model that refuses unknown fields. A field may hold a number, a string, bytes, an `Array`, another
    `Value`, or a list or dict of those. `Array` is `numpy.ndarray`, of booleans, integers or floats of up to 64 bits.
    A received array is read-only, so copy it before you change it.

    Example:
        class ClassCounts(Value):
            examples: int
            counts: Array  # (classes,)

        reply = ClassCounts(examples=5, counts=np.array([2, 3]))
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)

    def _for_sending(self) -> Self:
        """What is sent in this value's place."""
        return self


class Nothing(Value):
    """An empty value, such as the reply to a task that returns no data."""


class IfSet:
    """Annotates a field that is not sent while it is None or False.

    So a value that does not use it keeps its digest, and a version that does not know it can still read that value.
    """


def as_sent(value: BaseModel) -> dict[str, Any]:
    optional, sent = _sent_only_if_set(type(value)), value._for_sending() if isinstance(value, Value) else value
    return {name: part for name, part in sent if not (name in optional and (part is None or part is False))}


@cache
def _sent_only_if_set(kind: type[BaseModel]) -> frozenset[str]:
    return frozenset(name for name, field in kind.model_fields.items() if IfSet in field.metadata)
