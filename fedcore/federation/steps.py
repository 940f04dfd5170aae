"""`Federation`, the object that a workflow talks to.

Every call is a step with a key, and its outcome is journalled once. A coordinator keeps nothing else: it runs the
workflow from the top, and each step that is already in the journal returns at once. A run takes one step at a time.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

from fedcore.bus.journal import Attendance, Entry
from fedcore.bus.messages import Plotted
from fedcore.errors import InputError
from fedcore.federation.asking import Asker, Call
from fedcore.federation.buffering import Buffer, Flushed, Pending, close_waves
from fedcore.federation.gathering import gather, wait_for_approvals
from fedcore.federation.noise import noised
from fedcore.federation.protection import Protection
from fedcore.federation.records import Records, encoded
from fedcore.federation.rounds import Combine
from fedcore.federation.run import Run, Stage
from fedcore.federation.secure.summing import SecureSum, check_fit_for_a_secure_sum
from fedcore.federation.shelf import Shelf
from fedcore.federation.site import seeded
from fedcore.federation.sums import Sum, added
from fedcore.federation.tasks import R, Task
from fedcore.federation.workshop import WORKSHOP
from fedcore.spec.privacy import MOST_IN_A_SECURE_SUM
from fedcore.values import Value

T = TypeVar("T")
State = TypeVar("State", bound=Value)
# Only the first needs any replies. The second waits for every site until the deadline, and the third not for one away.
WaitFor = Literal["quorum", "deadline", "those present"]


class Federation:
    def __init__(
        self,
        run: Run,
        sites: Iterable[str] = (),
        prefix: str = "",
        staged: Sequence[Mapping[str, str]] = (),
        protection: Protection | None = None,
    ) -> None:
        self.sites, self.protection = sorted(sites), protection or Protection.asked_by(run.spec)
        self._run, self._prefix, self._staged, self._records = run, prefix, staged, Records(run)
        self.shelf, self._asker = Shelf(self._records.kept), Asker(run)
        run.sites.update(self.sites)

    @property
    def run_id(self) -> str:
        return self._run.id

    @property
    def is_secure(self) -> bool:
        """Is even a site's own figure hidden, as with `secureAggregation: true`?"""
        return self.protection.is_strict

    @property
    def masks_totals(self) -> bool:
        return self.protection.masks_totals

    @property
    def masks_updates(self) -> bool:
        return self.protection.masks_updates

    @property
    def can_mask(self) -> bool:
        """Are these sites neither too few nor too many for a secure sum?"""
        return self._run.spec.privacy.threshold_among(len(self.sites)) <= len(self.sites) <= MOST_IN_A_SECURE_SUM

    def masks(self, task: Task[Any]) -> bool:
        """Would `sum` be a secure sum? Figures that may leave by site are added in the open where none can be held."""
        return self._must_mask(task) or (self.masks_totals and self.can_mask and task.work != "train")

    def under(self, protection: Protection) -> "Federation":
        return Federation(self._run, self.sites, self._prefix, self._staged, protection)

    def among(self, sites: Iterable[str]) -> "Federation":
        return Federation(self._run, sites, self._prefix, self._staged, self.protection)

    def within(self, key: str) -> "Federation":
        return Federation(self._run, self.sites, f"{self._prefix}{key}.", self._staged, self.protection)

    def recalling(self, staged: Mapping[str, str], *kept: Mapping[str, str]) -> "Federation":
        """Its tasks find what each site staged in the step that `staged` names. What `kept` names stays for later."""
        return Federation(self._run, self.sites, self._prefix, [staged, *kept], self.protection)

    def sampled(self, preferences: Mapping[str, float] | None = None) -> "Federation":
        """The share of sites that participation.fraction asks for, drawn from the seed and this place in the run.

        Each draw takes a site in proportion to exp(its preference).
        """
        return self.among(self._shuffled(preferences)[: self._run.spec.participation.sample_size(len(self.sites))])

    def panel(self) -> "Federation":
        """At most participation.validators sites, and the same ones each time, so that their figures compare."""
        seed, most = self._run.spec.seed, self._run.spec.participation.validators
        return self.among(sorted(self.sites, key=lambda site: seeded(seed, "panel", site).random())[:most])

    def hold_to(self, data_seals: Mapping[str, str]) -> None:
        """From now on, each of these sites answers only while its data has that seal."""
        self._run.data_seals |= data_seals

    def announce(self, stage: str, done: int = 0, total: int = 1, title: str | None = None) -> None:
        self._run.stage = Stage(stage, done, total, title)

    def tell(self, news: str) -> None:
        """For people who are watching the run."""
        self._run.news = news

    def plot(self, number: int, scalars: dict[str, float]) -> None:
        self._run.plotted = Plotted(round=number, scalars=scalars)

    def mark_checks_passed(self) -> None:
        """From here on, the run holds work that is worth resuming."""
        self._run.checks_passed = True
        WORKSHOP.dismiss()

    async def gathered(self) -> "Federation":
        """Waits for participation.sites sites that have the dataset, and makes them the run's sites."""
        return self.among(await self.once("sites", list[str], lambda: gather(self._run)))

    async def newcomers(self, key: str, known: Iterable[str]) -> "Federation":
        """The sites that are about now and have the dataset, other than those `known`."""

        async def look() -> list[str]:
            return sorted(
                site for site in set(self._run.candidates()) - set(known) if not self._run.is_out_of_reach(site)
            )

        return self.among(await self.once(key, list[str], look))

    async def awaiting_approval(self, key: str) -> list[str]:
        """The sites that hold the run for their owners' approval. It waits for them until the deadline."""
        return await self.once(key, list[str], lambda: wait_for_approvals(self._run, self.sites))

    async def once(self, key: str, kind: type[T], decide: Callable[[], Awaitable[T]]) -> T:
        """A decision of the coordinator's own, which a replay must not take again."""
        if committed := await self._records.journal.read(self._prefix + key):
            return await self._records.result(kind, committed)
        return (await self._records.commit(self._prefix + key, kind, await decide()))[0]

    async def compute(self, key: str, kind: type[T], work: Callable[[], T]) -> T:
        """`once`, for work that blocks."""
        return await self.once(key, kind, lambda: WORKSHOP.do(work))

    async def compute_with_torch(self, key: str, kind: type[T], work: Callable[..., T], *arguments: object) -> T:
        """The same in another process, which ends once the run's checks have passed. `work` must have a name."""
        return await self.once(key, kind, lambda: WORKSHOP.do_apart(partial(work, *arguments)))

    async def sum(self, key: str, task: Task[R], wait_for: WaitFor = "quorum") -> R:
        zero = _zero_of(task)
        if self.masks(task):
            check_fit_for_a_secure_sum(
                self.sites, privacy := self._run.spec.privacy, f"answer step {self._prefix}{key}"
            )
            secure = SecureSum(self._asker, task, zero, self._call(wait_for), privacy)
            total, self._run.held_as[self._prefix + key] = await secure.total(self._prefix + key)
            return total

        async def add(replies: AsyncIterator[tuple[str, R]]) -> R:
            running = Sum(zero)
            async for _, reply in replies:
                running.add(reply)
            return running.total()

        return await self._with_noise(key, task, await self.combine(key, task, task.reply_type(), add, wait_for))

    async def collect(self, key: str, task: Task[R], wait_for: WaitFor = "quorum") -> dict[str, R]:
        """Each site's reply by its name."""
        self._check_may_stand_alone(task)
        return (await self._asker.collect(self._prefix + key, task, self._call(wait_for)))[0]

    async def itemise(self, key: str, task: Task[R], wait_for: WaitFor = "quorum") -> tuple[R, dict[str, R] | None]:
        """The sum, and each site's reply unless that must stay hidden."""
        if self._must_mask(task):
            return await self.sum(key, task, wait_for), None
        by_site = await self.collect(key, task, wait_for)
        total = await asyncio.to_thread(added, _zero_of(task), by_site.values())
        return await self._with_noise(key, task, total), by_site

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
        buffer = Buffer(self._run, size, cap, keeps_replies)
        return await buffer.flush(self._prefix + key, task, self._shuffled(), pending, weigh)

    async def withdraw(self, pending: Pending) -> None:
        """Ends the tasks that the last flush left at the sites."""
        await close_waves(self._run, pending.waves)

    async def attendance(self, key: str) -> Attendance:
        """Who counted in a round that has closed."""
        committed = await self._records.journal.read(self._step(key))
        assert committed, f"{key} has not closed"
        assert committed.entry.attendance, f"{key} is not a round"
        return committed.entry.attendance

    async def staged_in(self, key: str) -> dict[str, str]:
        """For `recalling`: the round's step, by each site whose reply counted in it."""
        return dict.fromkeys((await self.attendance(key)).counted, self._step(key))

    async def every_attendance(self) -> dict[str, Attendance]:
        """By key, for all of the run's rounds so far."""
        return {key: c.entry.attendance async for key, c in self._records.journal.entries() if c.entry.attendance}

    async def loop(
        self,
        key: str,
        start: State,
        step: Callable[["Federation", State], Awaitable[State]],
        until: Callable[[State], bool],
    ) -> State:
        """Commits the state after each pass. A replay jumps to the last, so the passes before it can be deleted."""
        full_key, records = self._prefix + key, self._records
        last = await records.journal.read(full_key)
        state = await records.result(type(start), last) if last else start
        while True:
            passes = last.entry.passes if last else 0
            if passes:
                await records.kept.drop(f"{full_key}.{passes}.>")
                await records.kept.drop(f"{full_key}.after-{passes - 1}")
            if until(state):
                return state
            state = await step(self.within(f"{key}.{passes + 1}"), state)
            parcel = await records.kept.put(f"{full_key}.after-{passes + 1}", await encoded(state))
            last = await records.journal.commit(full_key, entry := Entry(result=parcel, passes=passes + 1), after=last)
            if last.entry != entry:
                state = await records.result(type(start), last)

    async def combine(
        self, key: str, task: Task[Any], kind: type[T], combine: Combine[T], wait_for: WaitFor = "quorum"
    ) -> T:
        """A round. Only what `combine` makes of the replies is journalled, and it may be called more than once."""
        self._check_may_stand_alone(task)
        return (await self._asker.ask(self._prefix + key, task, self._call(wait_for), kind, combine))[0]

    def _call(self, wait_for: WaitFor) -> Call:
        run, asked = self._run, len(self.sites)
        quorum = min(run.spec.participation.quorum or asked, asked) if wait_for == "quorum" else 0
        return Call(self.sites, quorum, self.sites if wait_for == "those present" else run.absent, self._staged)

    def _must_mask(self, task: Task[Any]) -> bool:
        is_hidden = self.masks_updates if task.work == "train" else self.masks_totals
        return self.is_secure or (is_hidden and task.consent_needed(is_masked=False) == "updates")

    def _check_may_stand_alone(self, task: Task[Any]) -> None:
        if self._must_mask(task) and not task.stands_alone:
            raise InputError(f"{task.task_name} needs each site's reply, which privacy.secureAggregation hides.")

    async def _with_noise(self, key: str, task: Task[R], total: R) -> R:
        """That which hides a whole site. It is a step, so that a replay draws none again."""
        if (noise := task.noise_asked()) is None or noise.level != "site":
            return total
        return await self.compute(f"{key}.noise", type(total), lambda: noised(total, noise.deviation))

    def _step(self, key: str) -> str:
        return self._run.held_as.get(self._prefix + key, self._prefix + key)

    def _shuffled(self, preferences: Mapping[str, float] | None = None) -> list[str]:
        random = seeded(self._run.spec.seed, self._prefix)
        if preferences:
            return sorted(self.sites, key=lambda site: -preferences.get(site, 0) - random.gumbel())
        return [self.sites[index] for index in random.permutation(len(self.sites))]


def _zero_of(task: Task[R]) -> R:
    if (zero := task.zero()) is None:
        raise TypeError(f"{task.task_name} cannot be summed, as it declares no zero().")
    return zero
