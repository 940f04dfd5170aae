"""Tracks each site's cumulative contribution to the weights: one vector for each site, however many rounds run.

The hub keeps the vectors in the run's artifact store. A checkpoint only refers to them, so a round rewrites only the
vectors of the sites that took part.

Under secure aggregation the hub sees no single update, so each site tracks its own contribution. A round's divisor is
known only once the round has closed. So a site stages its latest update beside its total, and a later task tells it
what each round was divided by.
"""

import asyncio
from dataclasses import dataclass
from itertools import count
from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from fedcore.analyses.training.strategies.base import Step, strategy_of
from fedcore.analyses.training.trainable import Trainable
from fedcore.analyses.training.update import Update
from fedcore.bus.blobs import BlobRef
from fedcore.core.errors import InputError
from fedcore.core.values import Array, Nothing, Value
from fedcore.models.classifier import Weights
from fedcore.models.contributions import Contributions, Layout, OwnContribution, RunContributions, excess_share
from fedcore.protocol.federation import ArtifactStore
from fedcore.protocol.site import Site, staged
from fedcore.protocol.tasks import Task, task
from fedcore.spec.experiment import ProvenanceSpec
from fedcore.spec.train import TrainSpec


class SiteTotal(Value):
    """A site's cumulative contribution to the weights."""

    total: Array  # including what the server's momentum will apply in later rounds
    owed: Array | None  # the part of the total that momentum has yet to apply after `round`
    round: int


class Vector(Value):
    values: Array


class KeptRound(Value):
    number: int
    weights: BlobRef
    updates: dict[str, BlobRef]


class ContributionRefs(Value):
    """Where the contributions up to some round are stored."""

    accounts: dict[str, BlobRef] = Field(default_factory=dict)  # each site's SiteTotal
    rounds: list[KeptRound] = Field(default_factory=list)

    def scopes_with(self, best: "ContributionRefs") -> set[str]:
        """The artifacts that a checkpoint needs: all of these, and the best round's totals and its own updates."""
        rounds = (*best.rounds[-1:], *self.rounds)
        of_rounds = (ref for kept in rounds for ref in (kept.weights, *kept.updates.values()))
        return {ref.scope for ref in (*best.accounts.values(), *self.accounts.values(), *of_rounds)}


@dataclass(frozen=True)
class ContributionTracker:
    """Accumulates the sites' contributions at the hub, and keeps the single updates of the last rounds."""

    layout: Layout
    keep_rounds: int
    momentum: float

    @classmethod
    def of(cls, weights: Weights, parts: Trainable, train: TrainSpec, spec: ProvenanceSpec) -> Self:
        momentum = strategy_of(train).contribution_decay(train)
        return cls(parts.layout(weights), min(spec.keep_rounds, train.rounds), momentum)

    def check_size(self, sites: int, sampled: int, max_gigabytes: float) -> None:
        each, rounds = 4 * self.layout.size / 1e9, self.keep_rounds and self.keep_rounds + 1
        if (needed := each * (1 + sites + rounds * (1 + sampled))) > max_gigabytes:
            fewer = f"Set keepRounds to 0 for {each * (1 + sites):.3g} GB, or raise" if rounds else "Raise"
            raise InputError(
                f"Provenance would keep up to {needed:.3g} GB, for {sites} sites and a model of {1000 * each:.3g} MB. "
                f"{fewer} spec.provenance.maxGigabytes from {max_gigabytes:g}. A smaller or frozen model needs less."
            )

    async def add_round(
        self, store: ArtifactStore, refs: ContributionRefs, number: int, step: Step
    ) -> ContributionRefs:
        totals, updates, contributions = dict(refs.accounts), {}, iter(step.contributions)
        places = (f"{number}-{index}" for index in count())
        while contribution := await asyncio.to_thread(next, contributions, None):
            site, place = contribution.site, next(places)
            earlier = await store.get(SiteTotal, totals[site]) if site in totals else None
            site_total = await asyncio.to_thread(self._accumulated, earlier, contribution.step, number)
            totals[site] = await store.put(f"account-{place}", site_total)
            if self.keep_rounds:
                update = Vector(values=self.layout.vector(contribution.update))
                updates[site] = await store.put(f"update-{place}", update)
        if not self.keep_rounds:
            return ContributionRefs(accounts=totals)
        weights = await store.put(f"weights-{number}", Vector(values=self.layout.vector(step.weights)))
        kept = KeptRound(number=number, weights=weights, updates=updates)
        return ContributionRefs(accounts=totals, rounds=[*refs.rounds, kept][-self.keep_rounds :])

    async def load(
        self, store: ArtifactStore, start: Weights, best: ContributionRefs, best_round: int, latest: ContributionRefs
    ) -> RunContributions:
        sites = sorted(best.accounts)
        totals = np.empty((len(sites), self.layout.size), np.float32)
        for row, site in zip(totals, sites, strict=True):
            site_total = await store.get(SiteTotal, best.accounts[site])
            row[:] = site_total.total - self._unapplied(site_total, best_round)
        whole_run = Contributions(layout=self.layout, weights=self.layout.vector(start), sites=sites, by_site=totals)
        kept = {one.number: one for one in (*best.rounds[-1:], *latest.rounds)}
        rounds = [(number, await self._of_round(store, kept[number])) for number in sorted(kept)]
        return RunContributions(whole_run, rounds)

    async def totals(self, store: ArtifactStore, refs: ContributionRefs) -> dict[str, SiteTotal]:
        return {site: await store.get(SiteTotal, ref) for site, ref in refs.accounts.items()}

    def totals_in(self, whole_run: Contributions, number: int) -> dict[str, SiteTotal]:
        """The totals of an earlier run, whose contributions reach up to this round."""
        rows = zip(whole_run.sites, whole_run.by_site, strict=True)
        return {site: SiteTotal(total=row, owed=None, round=number) for site, row in rows}

    async def put_totals(self, store: ArtifactStore, name: str, totals: dict[str, SiteTotal]) -> dict[str, BlobRef]:
        return {site: await store.put(f"account-{name}-{at}", own) for at, (site, own) in enumerate(totals.items())}

    async def put_round(self, store: ArtifactStore, number: int, kept: Contributions) -> KeptRound:
        rows = enumerate(zip(kept.sites, kept.by_site, strict=True))
        updates = {site: await store.put(f"update-{number}-{at}", Vector(values=row)) for at, (site, row) in rows}
        weights = await store.put(f"weights-{number}", Vector(values=kept.weights))
        return KeptRound(number=number, weights=weights, updates=updates)

    def _accumulated(self, earlier: SiteTotal | None, step: Weights, number: int) -> SiteTotal:
        total, unapplied = self.layout.vector(step), None
        if self.momentum:
            unapplied = self.momentum * total
            unapplied[self.layout.first_statistic :] = 0
            unapplied += self._unapplied(earlier, number) if earlier else 0
        return SiteTotal(total=total + earlier.total if earlier else total, owed=unapplied, round=number)

    def _unapplied(self, site_total: SiteTotal, number: int) -> np.ndarray | int:
        return 0 if site_total.owed is None else site_total.owed * self.momentum ** (number - site_total.round)

    async def _of_round(self, store: ArtifactStore, kept: KeptRound) -> Contributions:
        updates = np.empty((len(kept.updates), self.layout.size), np.float32)
        for row, ref in zip(updates, kept.updates.values(), strict=True):
            row[:] = (await store.get(Vector, ref)).values
        weights = (await store.get(Vector, kept.weights)).values
        return Contributions(layout=self.layout, weights=weights, sites=list(kept.updates), by_site=updates)


@staged("Running")
class RunningTotal(Value):
    """The contribution that a site tracks for itself."""

    earlier: Array  # the sum over its earlier rounds
    latest: Array  # not yet divided
    round: int  # of the latest, from 0


def stage_contribution(site: Site, update: Update, before: Weights, layout: Layout, divisors: list[float]) -> None:
    statistics = {name: summed - update.examples * before[name] for name, summed in update.statistics.items()}
    latest = layout.vector(update.change | statistics)
    site.state.stage(RunningTotal(earlier=_total(site, layout, divisors), latest=latest, round=len(divisors)))


@task("CloseAccount")
class SaveContribution(Task[Nothing]):
    """The site saves its contribution up to the best round in its own records. Nothing leaves."""

    work: ClassVar[str] = "provenance"
    allow_unmasked: ClassVar[bool] = True
    layout: Layout
    divisors: list[float]
    change: Array  # of the weights, by all the sites
    sites: int

    def run(self, site: Site) -> Nothing:
        added = _total(site, self.layout, self.divisors)
        credited = added.copy()
        for _, place, _ in self.layout.places():
            delta = self.change[place]
            along = np.array(added[place] @ delta, float)
            credited[place] -= float(excess_share(along, float(delta @ delta), self.sites)) * delta
        OwnContribution(added=added, credited=credited).save(site.records, site.run)
        return Nothing()


def _total(site: Site, layout: Layout, divisors: list[float]) -> np.ndarray:
    running = site.state.recall(RunningTotal)
    return running.earlier + running.latest / divisors[running.round] if running else np.zeros(layout.size, np.float32)
