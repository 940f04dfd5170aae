"""What a task sees of the site that it runs at."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import Field

from fedcore.bus.messages import Sentence
from fedcore.data import patients
from fedcore.data.dataset import Dataset
from fedcore.data.manifest import Example, Progress
from fedcore.federation.board import Board
from fedcore.federation.cache import Cache
from fedcore.federation.secure.vault import Vault
from fedcore.federation.state import State
from fedcore.values import Value

T = TypeVar("T")
PoolPrecision = Literal["bfloat16", "float32"]


class Pool(NamedTuple):
    board: Board
    precision: PoolPrecision  # of the worker too, which would not find the replicas' results under another


class Introduction(Value):
    """What a site says of itself at the census, to a hub that has proposed its run."""

    version: Sentence
    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None  # of all its data together
    declines: dict[Sentence, Sentence]  # kinds of work, and why
    keeps_results: bool


@dataclass(frozen=True)
class Site:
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
    data_seal: str | None = None  # by which the hub holds the site to this data for the whole run
    consents: frozenset[str] = frozenset()  # what its owner has consented to for this run
    secrets: Path = Path("secrets")  # the run's
    records: Path = Path()  # a folder that outlasts every run
    introduce: Callable[[], Introduction | None] = lambda: None  # raises if the site cannot see the run through

    @property
    def vault(self) -> Vault:
        return Vault(self.secrets, self.name)

    @property
    def least_group(self) -> int:
        """The fewest examples that surely come from enough patients, for a task that does not know whose they are."""
        examples = self.data.manifest.examples
        return self.remember("least group", lambda: patients.examples_sure_to_span(examples, self.least_patients))

    def has_enough_patients(self, examples: Iterable[Example]) -> bool:
        return patients.count_patients(examples) >= self.least_patients

    def sample(self, examples: Sequence[Example], size: int) -> list[Example]:
        """About the first `size` examples, raised to enough patients. It is empty if there are too few."""
        return patients.sample(examples, size, self.least_patients)

    def is_enough(self, examples: np.ndarray) -> bool:
        """Are there so many distinct ones that a figure on them may leave?"""
        return len(np.unique(examples)) >= self.least_group

    @property
    def precision(self) -> PoolPrecision | None:
        """Of the foundation models. None is the quickest that this machine has."""
        return self.pool.precision if self.pool else None

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        """Saves later tasks of the run the work. A restart forgets it, so `compute` must give the same again."""
        if key not in self.memory:
            self.memory[key] = compute()
        return self.memory[key]


def seeded(seed: int, *names: str) -> np.random.Generator:
    return np.random.default_rng([seed, int.from_bytes(hashlib.sha256(repr(names).encode()).digest())])
