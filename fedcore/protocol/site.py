"""`Site`: what a task sees of the site that it runs at, and the state that it can keep there for later tasks."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
import structlog
from pydantic import Field

from fedcore.bus.codec import digest_of, pack, unpack
from fedcore.bus.messages import Sentence
from fedcore.core.files import read_checked, write_checked
from fedcore.core.values import Value
from fedcore.data import patients
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset
from fedcore.data.manifest import Example, Progress
from fedcore.protocol.gpu_queue import GpuQueue

V = TypeVar("V", bound=Value)
_STAGED_NAMES: dict[type[Value], str] = {}
T = TypeVar("T")
PoolPrecision = Literal["bfloat16", "float32"]

log = structlog.get_logger()


def staged(name: str) -> Callable[[type[V]], type[V]]:
    """Names a kind of value that tasks stage. Sites' folders and the journal hold the name, so it never changes."""

    def register(kind: type[V]) -> type[V]:
        _STAGED_NAMES[kind] = name
        return kind

    return register


def staged_name(kind: type[Value]) -> str:
    return _STAGED_NAMES[kind]


class State:
    """Values that a site keeps from one task to a later one, such as an optimiser's state.

    A task stages a value under its step's key. The site cannot know whether that reply will count, so a later task
    recalls the value only if the hub names the step. Values that are no longer named stay while there is room, in case
    the hub is restored from a backup and names them again.
    """

    def __init__(self, folder: Path, step: str, counted: Sequence[str], history_bytes: int = 0) -> None:
        """Of the `counted` steps, the first is the one to recall, and the others are kept for later.

        For each kind of value, up to `history_bytes` of the values of other steps are kept too.
        """
        self._folder, self._step, self._counted, self._history_bytes = folder, step, counted, history_bytes
        self.lost: set[str] = set()  # the kinds that could not be recalled, which the reply reports

    def recall(self, kind: type[V]) -> V | None:
        """Returns the value staged in the step that the hub names, or None if it names none or the value is lost."""
        if not self._counted:
            return None
        if (content := read_checked(self._path(kind, self._counted[0]))) is None:
            self.lost.add(name := staged_name(kind))
            log.warning("has lost what it staged, and starts afresh", kind=name, staged_in=self._counted[0])
            return None
        return unpack(kind, content)

    def stage(self, value: Value) -> None:
        """Stores a value under this step's key, and deletes the oldest ones for which there is no room."""
        write_checked(path := self._path(type(value), self._step), pack(value))
        named = {path, *(self._path(type(value), step) for step in self._counted)}
        room = min(self._history_bytes, shutil.disk_usage(path).free // 10)
        for other in sorted(set(path.parent.iterdir()) - named, key=lambda file: -file.stat().st_mtime_ns):
            if (room := room - other.stat().st_size) < 0:
                other.unlink()

    def note(self, value: Value) -> None:
        """Keeps a value in place of the last one of its kind, whether or not its step comes to count."""
        write_checked(self._folder / f"{staged_name(type(value))}.note", pack(value))

    def noted(self, kind: type[V]) -> V | None:
        content = read_checked(self._folder / f"{staged_name(kind)}.note")
        return unpack(kind, content) if content else None

    def copy_to(self, folder: Path) -> None:
        """Copies the values of every kind that `recall` would give."""
        for path in self._folder.glob(f"*/{_file_of(self._counted[0])}") if self._counted else ():
            if content := read_checked(path):
                write_checked(folder / path.parent.name, content)

    def stage_from(self, folder: Path) -> None:
        """Stages the values that `copy_to` left in a folder."""
        for path in folder.glob("[!.]*"):
            if content := read_checked(path):
                write_checked(self._folder / path.name / _file_of(self._step), content)

    def _path(self, kind: type[Value], step: str) -> Path:
        return self._folder / staged_name(kind) / _file_of(step)


def _file_of(step: str) -> str:
    return digest_of(step.encode())[:32]


class Pool(NamedTuple):
    """A site's pool of GPU replicas."""

    queue: GpuQueue
    precision: PoolPrecision  # the worker uses it too, as it is part of the cache's keys


class Introduction(Value):
    """What a site says about itself at the census of a proposed run."""

    version: Sentence
    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None  # of all its data together
    declines: dict[Sentence, Sentence]  # kinds of work, and why
    keeps_results: bool


@dataclass(frozen=True)
class Site:
    """The site at which a task runs.

    Its methods are how a task leaves out figures on small groups. The site's egress check then refuses any reply in
    which a count marked `GROUPS` is still too small.

    Attributes:
        name: The site's name at the hub.
        random: A numpy generator, seeded by the run, the site and the step.

    Example:
        >>> def run(self, site: Site) -> Bands:
        ...     counts[counts < site.least_group] = 0
    """

    name: str
    data: Dataset
    cache: Cache
    random: np.random.Generator  # from the seed, the site and the step
    progress: Progress
    memory: dict[str, Any]
    state: State
    pool: Pool | None = None
    gallery: Path | None = None  # for a page of pictures that may not leave. It outlasts the run.
    least_patients: int = 1  # the policy's leastGroup: a task leaves out any figure that would rest on fewer
    run: str = ""
    data_seal: str | None = None  # pins the site to this data for the whole run
    consents: frozenset[str] = frozenset()  # what its owner has consented to for this run
    secrets: Path = Path("secrets")  # the file of the run's secure aggregation secrets
    records: Path = Path()  # a folder that outlasts every run
    introduce: Callable[[], Introduction | None] = lambda: None  # raises if the site cannot finish the run

    @property
    def least_group(self) -> int:
        """The fewest examples that a figure may rest on (the minimum cell size).

        Any that many come from at least the policy's `leastGroup` patients, so it is higher where patients have several
        examples. It is for tasks that do not know whose examples they count.
        """
        examples = self.data.manifest.examples
        return self.remember("least group", lambda: patients.examples_sure_to_span(examples, self.least_patients))

    def has_enough_patients(self, examples: Iterable[Example]) -> bool:
        return patients.count_patients(examples) >= self.least_patients

    def sample(self, examples: Sequence[Example], size: int) -> list[Example]:
        """About the first `size` examples, or as many as it takes to span enough patients. With too few, none."""
        return patients.sample(examples, size, self.least_patients)

    def is_enough(self, examples: np.ndarray) -> bool:
        """Whether a figure on these examples may leave.

        Args:
            examples: The examples' numbers, which may repeat.

        Returns:
            True if at least `least_group` of them are distinct.

        Example:
            >>> count = len(dark) if site.is_enough(dark) else 0
        """
        return len(np.unique(examples)) >= self.least_group

    @property
    def precision(self) -> PoolPrecision | None:
        """The foundation models' precision. None means the fastest on this machine."""
        return self.pool.precision if self.pool else None

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        """Caches a value in memory for later tasks. A restart loses it, so `compute` must be deterministic."""
        if key not in self.memory:
            self.memory[key] = compute()
        return self.memory[key]


def seeded(seed: int, *names: str) -> np.random.Generator:
    """A generator that depends only on the seed and the names."""
    return np.random.default_rng([seed, int.from_bytes(hashlib.sha256(repr(names).encode()).digest())])
