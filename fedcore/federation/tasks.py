"""A task is a registered name with typed parameters. Only those travel: a site runs the code that it has installed."""

from abc import abstractmethod
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints

from fedcore.bus.values import Value
from fedcore.errors import FedcoreError
from fedcore.federation.site import Site
from fedcore.federation.sums import size_of

R = TypeVar("R", bound=Value)
T = TypeVar("T", bound="type[Task[Any]]")

MOST_UNDECLARED = 2**28  # bytes, for a reply whose task declares no shapes
SLACK = 2**16  # so that a reply of slightly the wrong shape is rejected for its shape
_REGISTERED: dict[str, type["Task[Any]"]] = {}


class Task(Value, Generic[R]):
    """A subclass's docstring says what leaves the site."""

    sends_pixels: ClassVar[bool] = False

    @abstractmethod
    def run(self, site: Site) -> R: ...

    def zero(self) -> R | None:
        """The sum of no replies. It declares a reply's shapes and types, and a task that is summed must have one."""
        return None

    def vet(self, reply: R) -> None:
        """Raises MalformedError for a reply of the declared shapes that no honest site could have given."""

    def most_bytes(self) -> int:
        """A larger reply is rejected before it is fetched."""
        zero = self.zero()
        return MOST_UNDECLARED if zero is None else size_of(zero) + SLACK

    @classmethod
    def reply_type(cls) -> type[R]:
        return get_type_hints(cls.run)["return"]


def task(kind: T) -> T:
    if _REGISTERED.setdefault(kind.__name__, kind) is not kind:
        raise TypeError(f"Two tasks are called {kind.__name__}.")
    return kind


def task_named(name: str) -> type[Task[Any]]:
    if name not in _REGISTERED:
        raise FedcoreError(f"This site does not know the task {name!r:.60}. Install the hub's version of fedcore.")
    return _REGISTERED[name]
