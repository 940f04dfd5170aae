"""`Task`: a registered name with typed parameters. Only those travel, so a site runs only its installed code."""

from abc import abstractmethod
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints, overload

import structlog
from pydantic import Field

from fedcore.core.errors import FedcoreError
from fedcore.core.values import Value
from fedcore.protocol.disclosures import REVEALING
from fedcore.protocol.site import Site
from fedcore.protocol.sums import size_of
from fedcore.spec.privacy import Consent, Level, Spend

R = TypeVar("R", bound=Value)
T = TypeVar("T", bound="type[Task[Any]]")
MAX_UNDECLARED = 2**28  # bytes, for a reply whose task declares no shapes
SLACK = 2**16  # so that a reply of slightly the wrong shape is rejected for its shape
MIN_SITES_FOR_SMALL_GROUPS = 3  # in a secure sum. Of two, each could work out the other's part.
ANALYSES = "fedcore.analyses"  # the entry point group of analyses
_REGISTERED: dict[str, type["Task[Any]"]] = {}


class Noise(Value):
    """The Gaussian noise that a task asks for, at the level of a record or of a site."""

    level: Level
    multiplier: float = Field(gt=0, le=1e6)
    bound: float = Field(ge=1e-6, le=1e12)  # the L2 norm to which one record's or one site's part is clipped

    @property
    def std(self) -> float:
        return self.multiplier * self.bound


class Queries(Value):
    run: str  # whose model is queried
    count: int


Cost = Spend | Queries


class Task(Value, Generic[R]):
    """What a site computes in one round. Its fields are its parameters, and its type argument is its reply.

    Register a subclass with `@task`, and say in its docstring what leaves the site.

    Example:
        >>> @task
        ... class CountTests(Task[Total]):
        ...     def run(self, site: Site) -> Total:
        ...         return Total(count=len(site.data.examples("test")))
        ...
        ...     def zero(self) -> Total:
        ...         return Total(count=0)
    """

    task_name: ClassVar[str] = "a task without @task"
    work: ClassVar[str] = "other"  # its kind, a key of `DISCLOSURES`
    allow_unmasked: ClassVar[bool] = False  # is its reply sent unmasked, even under secure aggregation?
    is_figure: ClassVar[bool] = False  # is its reply only counts and scores, though its kind of work is revealing?
    adds_its_own_noise: ClassVar[bool] = False  # does `run` add the record-level noise? By default `Egress` does.

    @abstractmethod
    def run(self, site: Site) -> R:
        """Computes the reply at a site.

        Args:
            site: The site's data, random generator and limits.

        Returns:
            The reply. Annotate its type, as the hub decodes it by that annotation.
        """

    def zero(self) -> R | None:
        """The sum of no replies, which declares a reply's shapes and types.

        Returns:
            A reply that is all zeros. The default, None, is only for a task that is never summed.
        """
        return None

    def expanded(self, reply: R) -> R:
        """Decompresses a reply to its declared shapes. The hub calls it before any check."""
        return reply

    def validate_reply(self, reply: R) -> None:
        """Raises MalformedError for a reply of the declared shapes that no honest site could have given."""

    def consent_needed(self, is_masked: bool) -> Consent | None:
        """What a site's owner must have consented to before this reply may leave."""
        is_revealing = self.work in REVEALING and not (self.is_figure or self.allow_unmasked)
        return "updates" if is_revealing and not is_masked else None

    def reads_small_groups(self) -> bool:
        """Whether the reply counts groups below the policy's `leastGroup`, and so may leave only in a secure sum."""
        return False

    def columns_read(self) -> list[str] | None:
        """The columns of groups, such as sex or age, that the reply describes. None means all that the site has."""
        return []

    def run_asked_about(self) -> str | None:
        """The run whose model this task queries, if it is a query."""
        return None

    def noise_asked(self) -> Noise | None:
        """The noise to add. At record level `run` must clip each record's part; at site level `Egress` clips."""
        return None

    def cost(self, site: Site) -> Cost | None:
        """What a reply spends of the site's privacy budget."""
        noise = self.noise_asked()
        return Spend(noise_multiplier=noise.multiplier) if noise and noise.level == "record" else None

    def most_bytes(self) -> int:
        """The largest size of a reply. The hub rejects a larger one without fetching it."""
        zero = self.zero()
        return MAX_UNDECLARED if zero is None else size_of(zero) + SLACK

    @classmethod
    def reply_type(cls) -> type[R]:
        return get_type_hints(cls.run)["return"]


@overload
def task(name: str, /) -> Callable[[T], T]: ...
@overload
def task(kind: T, /) -> T: ...
def task(given: str | T, /) -> T | Callable[[T], T]:
    """Registers a `Task` under the name by which the hub asks for it and the journal and audit logs record it.

    Args:
        given: The name, which must be unique. Used bare, the decorator takes the class's name.

    Returns:
        The class, or a decorator for it.

    Example:
        >>> @task("brightness.CountBands")
        ... class CountBands(Task[Bands]): ...
    """

    def register(kind: T) -> T:
        kind.task_name = given if isinstance(given, str) else kind.__name__
        if _REGISTERED.setdefault(kind.task_name, kind) is not kind:
            raise TypeError(f"Two tasks are called {kind.task_name}.")
        return kind

    return register if isinstance(given, str) else register(given)


def task_named(name: str) -> type[Task[Any]]:
    if name not in _REGISTERED:
        _import_analyses()
    if name not in _REGISTERED:
        raise FedcoreError(
            f"This site does not know the task {name!r:.60}. "
            "Install the hub's version of fedcore, and the packages of the Experiment's analyses."
        )
    return _REGISTERED[name]


def _import_analyses() -> None:
    for entry in entry_points(group=ANALYSES):
        try:
            entry.load()
        except Exception:  # one broken package must not keep the others' tasks unknown
            structlog.get_logger().error("cannot import an analysis", name=entry.name, exc_info=True)
