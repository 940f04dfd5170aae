"""The account that the hub keeps of who moved the weights: one vector for each site, however many rounds run.

The vectors lie on the run's shelf and a checkpoint only refers to them, so a round rewrites only its own sites'.

Under secure aggregation the hub cannot keep a ledger, so each site keeps its own account.

A round's weights are known only once it has closed. So a site stages its latest update beside its total, and a later
task tells it what each round was divided by.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from fedcore.analyses.training.trainable import Trainable
from fedcore.analyses.training.update import Credit, Update
from fedcore.bus.blobs import BlobRef
from fedcore.core.errors import InputError
from fedcore.core.values import Array, Nothing, Value
from fedcore.models.classifier import Weights
from fedcore.models.contributions import Contributions, Layout, OwnAccount, Statement
from fedcore.protocol.federation import ArtifactStore
from fedcore.protocol.site import Site, staged
from fedcore.protocol.tasks import Task, task
from fedcore.spec.experiment import ProvenanceSpec
from fedcore.spec.train import TrainSpec


class Account(Value):
    """A site's part in the change of the weights."""

    total: Array  # once the hub's momentum has run out
    owed: Array | None  # what momentum has yet to apply of it, after `round`
    round: int


class Vector(Value):
    values: Array


class KeptRound(Value):
    number: int
    weights: BlobRef
    updates: dict[str, BlobRef]


class Books(Value):
    """As they stood after some round."""

    accounts: dict[str, BlobRef] = Field(default_factory=dict)
    rounds: list[KeptRound] = Field(default_factory=list)

    def scopes(self) -> set[str]:
        of_rounds = (parcel for kept in self.rounds for parcel in (kept.weights, *kept.updates.values()))
        return {parcel.scope for parcel in (*self.accounts.values(), *of_rounds)}

    def of_one_round(self) -> "Books":
        return Books(accounts=self.accounts, rounds=self.rounds[-1:])


@dataclass(frozen=True)
class Ledger:
    layout: Layout
    keep_rounds: int
    momentum: float

    @classmethod
    def of(cls, weights: Weights, parts: Trainable, train: TrainSpec, spec: ProvenanceSpec) -> Self:
        momentum = train.server_momentum if train.strategy in ("fedavgm", "fedadam") else 0
        return cls(parts.layout(weights), min(spec.keep_rounds, train.rounds), momentum)

    def check_size(self, sites: int, sampled: int, most_gigabytes: float) -> None:
        each, rounds = 4 * self.layout.size / 1e9, self.keep_rounds and self.keep_rounds + 1
        if (needed := each * (1 + sites + rounds * (1 + sampled))) > most_gigabytes:
            fewer = f"Set keepRounds to 0 for {each * (1 + sites):.3g} GB, or raise" if rounds else "Raise"
            raise InputError(
                f"Provenance would keep up to {needed:.3g} GB, for {sites} sites and a model of {1000 * each:.3g} MB. "
                f"{fewer} spec.provenance.maxGigabytes from {most_gigabytes:g}. A smaller or frozen model needs less."
            )

    async def enter(
        self, artifacts: ArtifactStore, books: Books, number: int, credits: Iterator[Credit], after: Weights
    ) -> Books:
        accounts, updates = dict(books.accounts), {}
        places = (f"{number}-{index}" for index in count())
        while credit := await asyncio.to_thread(next, credits, None):
            site, place = credit.site, next(places)
            earlier = await artifacts.get(Account, accounts[site]) if site in accounts else None
            account = await asyncio.to_thread(self._credited, earlier, credit.step, number)
            accounts[site] = await artifacts.put(f"account-{place}", account)
            if self.keep_rounds:
                updates[site] = await artifacts.put(f"update-{place}", self._as_value(credit.update))
        if not self.keep_rounds:
            return Books(accounts=accounts)
        weights = await artifacts.put(f"weights-{number}", self._as_value(after))
        kept = KeptRound(number=number, weights=weights, updates=updates)
        return Books(accounts=accounts, rounds=[*books.rounds, kept][-self.keep_rounds :])

    async def statement(
        self, artifacts: ArtifactStore, start: Weights, best: Books, best_round: int, latest: Books
    ) -> Statement:
        sites = sorted(best.accounts)
        totals = np.empty((len(sites), self.layout.size), np.float32)
        for row, site in zip(totals, sites, strict=True):
            account = await artifacts.get(Account, best.accounts[site])
            row[:] = account.total - self._owed(account, best_round)
        whole_run = Contributions(layout=self.layout, weights=self.layout.vector(start), sites=sites, by_site=totals)
        kept = {one.number: one for one in (*best.rounds, *latest.rounds)}
        return Statement(
            whole_run, [(number, await self._of_round(artifacts, kept[number])) for number in sorted(kept)]
        )

    def _credited(self, earlier: Account | None, step: Weights, number: int) -> Account:
        total, owed = self.layout.vector(step), None
        if self.momentum:
            owed = self.momentum * total
            owed[self.layout.first_statistic :] = 0
            owed += self._owed(earlier, number) if earlier else 0
        return Account(total=total + earlier.total if earlier else total, owed=owed, round=number)

    def _owed(self, account: Account, number: int) -> np.ndarray | int:
        return 0 if account.owed is None else account.owed * self.momentum ** (number - account.round)

    async def _of_round(self, artifacts: ArtifactStore, kept: KeptRound) -> Contributions:
        updates = np.empty((len(kept.updates), self.layout.size), np.float32)
        for row, parcel in zip(updates, kept.updates.values(), strict=True):
            row[:] = (await artifacts.get(Vector, parcel)).values
        weights = (await artifacts.get(Vector, kept.weights)).values
        return Contributions(layout=self.layout, weights=weights, sites=list(kept.updates), by_site=updates)

    def _as_value(self, weights: Weights) -> Vector:
        return Vector(values=self.layout.vector(weights))


@staged("Running")
class Running(Value):
    earlier: Array
    latest: Array  # not yet divided
    round: int  # of the latest, from 0


def enter(site: Site, update: Update, before: Weights, layout: Layout, divisors: list[float]) -> None:
    statistics = {name: summed - update.examples * before[name] for name, summed in update.statistics.items()}
    latest = layout.vector(update.change | statistics)
    site.state.stage(Running(earlier=_total(site, layout, divisors), latest=latest, round=len(divisors)))


@task("CloseAccount")
class CloseAccount(Task[Nothing]):
    """Nothing leaves. The site files its account up to the best round."""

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
            if length := float((way := self.change[place]) @ way):
                credited[place] -= (float(added[place] @ way) / length - 1 / self.sites) * way
        OwnAccount(added=added, credited=credited).save(site.records, site.run)
        return Nothing()


def _total(site: Site, layout: Layout, divisors: list[float]) -> np.ndarray:
    running = site.state.recall(Running)
    return running.earlier + running.latest / divisors[running.round] if running else np.zeros(layout.size, np.float32)
