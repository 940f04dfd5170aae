"""`Federation`: the sites of a run, as an analysis or a strategy sees them.

Every call with a `key` is a step, whose outcome is journalled once. A coordinator keeps nothing else: it runs the
workflow from the top, and each step that is already in the journal returns at once. A run takes one step at a time.

Sites load analyses too, for their tasks. So this is only the interface, which the hub implements.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, Literal, Protocol, Self, TypeVar

from pydantic import Field

from fedcore.bus.blobs import BlobRef, Blobs
from fedcore.bus.codec import decode, encoded
from fedcore.bus.events import Event
from fedcore.bus.journal import Participation
from fedcore.bus.messages import Assignment, EarlierSplits, Fold
from fedcore.core.values import Value
from fedcore.protocol.tasks import R, Task
from fedcore.spec.experiment import Spec

T = TypeVar("T")
V = TypeVar("V", bound=Value)
Combine = Callable[[AsyncIterator[tuple[str, Any]]], Awaitable[T]]
# When a round closes. "quorum" needs a quorum of replies, and the other two need none: "deadline" waits for every site
# until the deadline, and "those present" does not wait for a site that is away.
WaitFor = Literal["quorum", "deadline", "those present"]


class Protection(Value):
    """Which of a run's replies go through the secure sum, as decided once from the census. By default, none do."""

    masks_totals: bool = False  # does a sum other than the training updates' go through the secure sum?
    masks_updates: bool = False
    is_strict: bool = False  # are the figures by site hidden too, as with `secureAggregation: true`?
    needs_consent: bool = False  # must a site that joins later have consented to single updates?

    @classmethod
    def asked_by(cls, spec: Spec) -> Self:
        """The protection that the Experiment asks for. It holds until the census has been taken."""
        is_strict = bool(spec.privacy.secure_aggregation)
        return cls(masks_totals=is_strict, masks_updates=is_strict, is_strict=is_strict)

    def requires_mask(self, task: Task[Any]) -> bool:
        """Whether the hub must not see a single site's reply to the task."""
        is_hidden = self.masks_updates if task.work == "train" else self.masks_totals
        return self.is_strict or (is_hidden and task.consent_needed(is_masked=False) == "updates")

    def masks(self, task: Task[Any], can_mask: bool) -> bool:
        """Whether the task's sum is masked: if it must be, or by default where the number of sites allows it."""
        return self.requires_mask(task) or (self.masks_totals and can_mask and task.work != "train")


class Wave(Value):
    """The tasks that one asynchronous round sent out."""

    version: int  # how many flushes came before it
    assignment: Assignment
    sites: list[str]  # that still have the task


class Pending(Value):
    """The tasks that are still at the sites after a flush. Keep it in the loop's state, for the next flush."""

    version: int = 0
    waves: list[Wave] = Field(default_factory=list)


class Flushed(Value, Generic[R]):
    """The outcome of an asynchronous round."""

    total: R
    replies: dict[str, R]  # by site, if they were asked for
    pending: Pending


class ArtifactStore:
    """Large values that a loop's state refers to but does not hold, as most passes leave them as they are.

    No site can read them, and they are deleted when the run ends.
    """

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def put(self, name: str, value: Value) -> BlobRef:
        """Stores a value. Each pass of a loop must use names of its own."""
        return await self._blobs.put(f"shelf-{name}", await encoded(value))

    async def get(self, kind: type[V], ref: BlobRef) -> V:
        return decode(kind, await self._blobs.get(ref))

    async def drop(self, scopes: Iterable[str]) -> None:
        """Deletes values. Call it only once a state that no longer refers to them has been committed."""
        for scope in scopes:
            await self._blobs.drop(scope)


class Federation(Protocol):
    """Some of a run's sites, and the steps that can be taken with them.

    Example:
        >>> async def run(self, fed: Federation, model: Classifier) -> Table:
        ...     total = await fed.sum("bands", CountBands(model=model))
    """

    sites: list[str]  # sorted
    run_id: str
    protection: Protection
    artifacts: ArtifactStore

    # Rounds

    async def sum(self, key: str, task: Task[R], wait_for: WaitFor = "quorum") -> R:
        """Sends a task to the sites and adds up their replies, through the secure sum where the run has one.

        Args:
            key: Names the step. No other step at this place in the run may have it.
            task: What each site computes. It must declare its `zero()`.
            wait_for: When the round closes.

        Returns:
            The sum of the replies that counted.
        """

    async def sum_of_all(self, key: str, task: Task[R]) -> R | None:
        """The sum over all of these sites, or None if the round closed without one of them.

        A secure sum then stays masked, as its difference from an earlier sum over all would show that site's reply.
        """

    async def collect(self, key: str, task: Task[R], wait_for: WaitFor = "quorum") -> dict[str, R]:
        """Sends a task to the sites, and keeps their replies apart. The arguments are those of `sum`.

        Returns:
            Each site's reply by its name.

        Raises:
            InputError: Secure aggregation hides single replies to this task.
        """

    async def itemise(self, key: str, task: Task[R], wait_for: WaitFor = "quorum") -> tuple[R, dict[str, R] | None]:
        """The sum, and each site's reply unless that must stay hidden."""

    async def combine(
        self, key: str, task: Task[Any], kind: type[T], combine: Combine[T], wait_for: WaitFor = "quorum"
    ) -> T:
        """Holds a round, and journals only what `combine` makes of the replies. That may be called more than once."""

    async def flush(
        self,
        key: str,
        task: Task[R],
        pending: Pending,
        weigh: Callable[[R, int], float],
        size: int,
        cap: int,
        keeps_replies: bool = False,
    ) -> Flushed[R]:
        """Sends `task` to the idle sites, and adds up the next `size` replies, to it or to earlier calls' tasks.

        Each is multiplied by `weigh(reply, staleness)`. A task that is more than `cap` flushes old is withdrawn.
        """

    async def withdraw(self, pending: Pending) -> None:
        """Ends the tasks that the last flush left at the sites."""

    async def participation(self, key: str) -> Participation:
        """Which sites counted in a round that has closed, and why the others did not."""

    async def participation_by_step(self) -> dict[str, Participation]:
        """The participation in each of the run's rounds so far, by the step's key."""

    async def staged_in(self, key: str) -> dict[str, str]:
        """Maps each site whose reply counted in a round to that round's step, which is what `recalling` takes."""

    # Steps that ask no site

    async def once(self, key: str, kind: type[T], decide: Callable[[], Awaitable[T]]) -> T:
        """Journals a decision of the coordinator's own, which a replay must not take again."""

    async def compute(self, key: str, kind: type[T], work: Callable[[], T]) -> T:
        """Like `once`, for work that blocks. It runs on a thread."""

    async def compute_with_torch(self, key: str, kind: type[T], work: Callable[..., T], *arguments: object) -> T:
        """Like `compute`, but in a child process that ends with the run's checks. `work` must be importable."""

    async def loop(
        self,
        key: str,
        start: V,
        step: Callable[["Federation", V], Awaitable[V]],
        until: Callable[[V], bool],
        done: int = 0,
    ) -> V:
        """Repeats `step`, and commits the state after each pass. A replay jumps to the last state.

        The passes are numbered from `done` + 1, for a loop that goes on from an earlier run's.
        """

    async def rest_until(self, when: float) -> None:
        """Sleeps until the time `when`, in seconds since the epoch. The run does not count as stalled meanwhile."""

    async def gathered(self) -> "Federation":
        """Waits for participation.sites sites that have the dataset, and makes them the run's sites."""

    async def newcomers(self, key: str, known: Iterable[str]) -> "Federation":
        """The sites that are online now and have the dataset, other than those `known`."""

    async def within_reach(self, key: str) -> "Federation":
        """Those of these sites that are online now and have the dataset, even if the Experiment excludes them."""

    async def awaiting_approval(self, key: str) -> list[str]:
        """The sites that hold the run for their owners' approval. It waits for them until the deadline."""

    # Other views of the same run

    def among(self, sites: Iterable[str]) -> "Federation":
        """A view that asks these sites."""

    def within(self, key: str) -> "Federation":
        """A view whose steps' keys begin with this one."""

    def under(self, protection: Protection) -> "Federation":
        """A view that masks what `protection` says."""

    def recalling(self, staged: Mapping[str, str], *kept: Mapping[str, str]) -> "Federation":
        """A view whose tasks recall what each site staged in the step that `staged` names for it.

        The sites also keep what they staged in the steps of `kept`, for later tasks.
        """

    def sampled(self, preferences: Mapping[str, float] | None = None) -> "Federation":
        """The share of sites that participation.fraction asks for, drawn from the seed and this place in the run.

        Each draw takes a site in proportion to exp(its preference).
        """

    def panel(self) -> "Federation":
        """At most participation.validators sites, and the same ones each time, so that their metrics are comparable."""

    @property
    def can_mask(self) -> bool:
        """Whether these sites are neither too few nor too many for a secure sum."""

    def masks(self, task: Task[Any]) -> bool:
        """Whether `sum` would be a secure sum. Replies that need no mask get none where `can_mask` is false."""

    def hold_to(self, data_seals: Mapping[str, str]) -> None:
        """From now on, each of these sites answers only while its data has that seal."""

    def keep_splits(self, earlier: EarlierSplits) -> None:
        """Has the sites split their data as they did in an earlier run. It must come before the first round."""

    def split_by(self, fold: Fold | None) -> None:
        """From now on the sites split their examples by this fold, or with None as the run does."""

    def read_afresh(self, check: int) -> None:
        """From now on the sites use their data as it is at this check for drift, without its labels."""

    # What people who watch the run see

    async def publish(self, key: str, event: Event) -> None:
        """Publishes an event, unless the run has one with this key. It must describe something that is committed."""

    def announce(self, stage: str, done: int = 0, total: int = 1, title: str | None = None) -> None:
        """Names the stage under way, and how many of its parts are done."""

    def set_status_line(self, line: str) -> None:
        """Sets the status line."""

    def plot(self, number: int, scalars: dict[str, float]) -> None:
        """Puts a round's metrics into the run's status, by their tags in TensorBoard."""

    def mark_checks_passed(self) -> None:
        """Records that the run's first checks have passed. From here on, it holds work that is worth resuming."""
