"""The base of everything that travels or is journalled: a typed, frozen record that may hold arrays."""

from functools import cache
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from numpy import ndarray as Array  # noqa: F401
else:

    def __getattr__(name: str) -> type:
        """So that a command with no arrays, such as `fedcore status`, does not wait for numpy."""
        if name != "Array":
            raise AttributeError(name)
        from numpy import ndarray

        return ndarray


Json = dict[str, Any]


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)


class Nothing(Value):
    pass


class IfSet:
    """Annotates a field that is not sent while it is None or False.

    So a value that does not use it keeps its digest, and a version that does not know it can still read that value.
    """


def as_sent(value: BaseModel) -> dict[str, Any]:
    optional = _sent_only_if_set(type(value))
    return {name: part for name, part in value if not (name in optional and (part is None or part is False))}


@cache
def _sent_only_if_set(kind: type[BaseModel]) -> frozenset[str]:
    return frozenset(name for name, field in kind.model_fields.items() if IfSet in field.metadata)
