"""Going on from a finished run: what it keeps of its training, and how a later run takes that up.

A later run continues the loop at the next round's number, which seeds the randomness. With the same weights, state and
data, it therefore takes the very steps that a longer first run would have taken. What the sites have staged, such as
their own layers, stays with them in their records.
"""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from fedcore.analyses.training.contributions import SiteTotal
from fedcore.analyses.training.history import History
from fedcore.analyses.training.strategies.base import StrategyState
from fedcore.bus.messages import RunId
from fedcore.bus.subjects import token
from fedcore.core.values import Nothing, Value
from fedcore.models.classifier import Weights
from fedcore.models.contributions import Contributions
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Task, task

Which = Literal["latest", "best"]  # of the rounds


class Staged(Value):
    """Which sites had staged state after a round."""

    sites: list[str] = Field(default_factory=list)
    divisors: list[float] = Field(default_factory=list)  # of the rounds so far, if the sites track their contributions


class Resumable(Value):
    """What going on needs, beside the models and the contributions that a run folder has anyway."""

    format: Literal[1] = 1
    memory: StrategyState = StrategyState()
    seen: bytes | None = None  # the observer's state, packed
    latest: Staged = Staged()
    best: Staged = Staged()
    totals: dict[str, SiteTotal] | None = None  # after the last round, unless they are the run's contributions
    is_tracked_at_sites: bool = False


class Stored(Value):
    """The training state that a run folder keeps, for a later run to go on from."""

    format: Literal[1] = 1
    history: History
    state: Resumable


class Resumption(Value):
    """All that a run takes over from an earlier one, beside the best model."""

    run: RunId | None  # None if its folder has lost its id
    history: History  # whose `earlier` says which round was chosen
    state: Resumable
    final: Weights | None  # None if they are the best round's
    whole_run: Contributions | None
    rounds: list[tuple[int, Contributions]]


@task("KeepState")
class KeepState(Task[Nothing]):
    """Copies what the site has staged into its records, where it outlasts the run. Nothing leaves."""

    work: ClassVar[str] = "results"
    allow_unmasked: ClassVar[bool] = True
    which: Which

    def run(self, site: Site) -> Nothing:
        site.state.copy_to(kept_state(site.records, site.run) / self.which)
        return Nothing()


@task("RestoreState")
class RestoreState(Task[Nothing]):
    """Stages what the site kept of an earlier run. Nothing leaves."""

    work: ClassVar[str] = "results"
    allow_unmasked: ClassVar[bool] = True
    earlier: RunId
    which: Which

    def run(self, site: Site) -> Nothing:
        site.state.stage_from(kept_state(site.records, self.earlier) / self.which)
        return Nothing()

    def run_asked_about(self) -> str:
        return self.earlier


def kept_state(records: Path, run: str) -> Path:
    return records / f"state.{token(run)}"
