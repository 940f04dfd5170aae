"""The state of the training loop: what is committed after each round, and what passes from one run to the next."""

from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from pydantic import Field

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.training.contributions import ContributionRefs, ContributionTracker
from fedcore.analyses.training.history import History
from fedcore.analyses.training.resumption import KeepState, RestoreState, Resumable, Resumption, Staged, Which
from fedcore.analyses.training.strategies.base import StrategyState
from fedcore.bus.blobs import BlobRef
from fedcore.bus.codec import pack
from fedcore.core.errors import InputError
from fedcore.core.values import IfSet, Nothing, Value
from fedcore.models.classifier import Weights
from fedcore.protocol.federation import Federation, Pending

Seen = TypeVar("Seen", bound=Value)


class Snapshot(Value):
    """The global weights after a round, and where the state that goes with them is kept."""

    weights: Weights
    personal_at: dict[str, str] = Field(default_factory=dict)  # by site: the step in which it staged its own layers
    books: ContributionRefs = ContributionRefs()  # the contributions that the hub tracks
    # Where the sites track their own contributions: the step in which each staged its own, and each round's divisor.
    accounts_at: dict[str, str] = Field(default_factory=dict)
    divisors: list[float] = Field(default_factory=list)
    dropped_at: dict[str, str] = Field(default_factory=dict)  # the step in which each staged its quantisation error
    strategy_at: Annotated[dict[str, str] | None, IfSet] = None  # the step in which each staged the strategy's state

    @property
    def staged_at(self) -> dict[str, str]:
        """The step in which each site last staged state. Where a run has several kinds, they name the same steps."""
        return self.personal_at or self.accounts_at or self.dropped_at or self.strategy_at or {}


class Checkpoint(Value, Generic[Seen]):
    """The state of the loop, which is committed after each round. A restarted coordinator resumes from it."""

    census: Census
    history: History
    latest: Snapshot
    best: Snapshot
    memory: StrategyState
    seen: Seen
    spent: list[str] = Field(default_factory=list)  # artifacts that only the previous checkpoint refers to
    kept: dict[str, BlobRef] = Field(default_factory=dict)  # some rounds' models, by round number


class ResumedContributions(Value):
    """Where an earlier run's contributions are stored in this run: up to its last round, and up to its best."""

    latest: ContributionRefs
    best: ContributionRefs


@dataclass(frozen=True)
class Handover:
    """Takes the loop's state from the end of one run to the start of another."""

    fed: Federation
    tracker: ContributionTracker | None
    kinds: list[str]  # the fields of a `Snapshot` in which this recipe names staged state

    @property
    def is_tracked_at_sites(self) -> bool:
        return bool(self.tracker) and self.fed.protection.masks_updates

    async def keep(self, end: Checkpoint[Seen], best: Snapshot, is_last_best: bool) -> Resumable:
        """Has the sites keep their state, and returns the hub's."""
        await self._keep_at_sites("latest", end.latest)
        if not is_last_best:
            await self._keep_at_sites("best", best)
        totals = None
        if self.tracker and not self.is_tracked_at_sites and (self.tracker.momentum or not is_last_best):
            totals = await self.tracker.totals(self.fed.artifacts, end.latest.books)
        return Resumable(
            memory=end.memory.model_copy(update={"pending": Pending()}),
            seen=None if isinstance(end.seen, Nothing) else pack(end.seen),
            latest=Staged(sites=sorted(end.latest.staged_at), divisors=end.latest.divisors),
            best=Staged(sites=sorted(best.staged_at), divisors=best.divisors),
            totals=totals,
            is_tracked_at_sites=self.is_tracked_at_sites,
        )

    def check(self, earlier: Resumption) -> None:
        if self.tracker and earlier.state.is_tracked_at_sites != self.is_tracked_at_sites:
            was, need = ("sites", "withheld") if earlier.state.is_tracked_at_sites else ("hub", "given")
            raise InputError(
                f"The earlier run's updates were kept at the {was}, and its provenance can go on only there. "
                f"Have the sites' consent to single updates {need} as it was then, or remove spec.provenance."
            )

    async def resume(self, earlier: Resumption, best_weights: Weights) -> tuple[Snapshot, Snapshot]:
        """The latest and the best round of the earlier run."""
        stored = await self.fed.once("resume.books", ResumedContributions, lambda: self._stored_contributions(earlier))
        latest = await self._restored("latest", earlier, earlier.final or best_weights, stored.latest)
        if earlier.history.best_round == len(earlier.history.rounds):
            return latest, latest
        return latest, await self._restored("best", earlier, best_weights, stored.best)

    async def _keep_at_sites(self, which: Which, snapshot: Snapshot) -> None:
        if staged := snapshot.staged_at:
            await (
                self.fed.among(staged)
                .recalling(staged)
                .collect(f"keep.{which}", KeepState(which=which), "those present")
            )

    async def _restored(self, which: Which, earlier: Resumption, weights: Weights, books: ContributionRefs) -> Snapshot:
        """A site that has not restored its state finds none in its next round, and the run then warns of that."""
        staged, key = getattr(earlier.state, which), f"resume.{which}"
        if self.kinds and earlier.run and (sites := set(staged.sites) & set(self.fed.sites)):
            await self.fed.among(sites).collect(key, RestoreState(earlier=earlier.run, which=which))
        steps = {kind: dict.fromkeys(sorted(set(staged.sites) & set(self.fed.sites)), key) for kind in self.kinds}
        return Snapshot(weights=weights, books=books, divisors=staged.divisors).model_copy(update=steps)

    async def _stored_contributions(self, earlier: Resumption) -> ResumedContributions:
        if not self.tracker or self.is_tracked_at_sites:
            return ResumedContributions(latest=ContributionRefs(), best=ContributionRefs())
        tracker, store, history = self.tracker, self.fed.artifacts, earlier.history
        kept = {number: await tracker.put_round(store, number, updates) for number, updates in earlier.rounds}
        last = [kept[number] for number in sorted(kept) if number > len(history.rounds) - tracker.keep_rounds]
        of_best = tracker.totals_in(earlier.whole_run, history.best_round) if earlier.whole_run else {}
        latest = ContributionRefs(
            accounts=await tracker.put_totals(store, "latest", earlier.state.totals or of_best), rounds=last
        )
        if history.best_round == len(history.rounds):
            return ResumedContributions(latest=latest, best=latest)
        own_round = [kept[history.best_round]] if history.best_round in kept else []
        best = ContributionRefs(accounts=await tracker.put_totals(store, "best", of_best), rounds=own_round)
        return ResumedContributions(latest=latest, best=best)
