"""The hub's implementation of `Federation`, which turns each call into journalled steps."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from fedcore.bus.codec import encoded
from fedcore.bus.events import Event, Events
from fedcore.bus.journal import Entry, Participation
from fedcore.bus.messages import EarlierSplits, Fold, Plotted
from fedcore.core.errors import InputError
from fedcore.core.values import Value
from fedcore.federation.async_rounds import Buffer, close_waves
from fedcore.federation.run import Run, Stage, wait_for_approvals, wait_for_sites
from fedcore.federation.secagg import SecureSum
from fedcore.federation.steps import Call, RoundRunner, StepStore
from fedcore.federation.torch_process import TORCH_PROCESS
from fedcore.privacy.gaussian import noised
from fedcore.protocol.federation import ArtifactStore, Combine, Federation, Flushed, Pending, Protection, WaitFor
from fedcore.protocol.site import seeded
from fedcore.protocol.sums import Sum, added
from fedcore.protocol.tasks import R, Task
from fedcore.spec.privacy import MAX_SECAGG_SITES, check_fit_for_a_secure_sum

T = TypeVar("T")
State = TypeVar("State", bound=Value)


class JournalledFederation(Federation):
    def __init__(
        self,
        run: Run,
        sites: Iterable[str] = (),
        prefix: str = "",
        staged: Sequence[Mapping[str, str]] = (),
        protection: Protection | None = None,
    ) -> None:
        self.sites, self.protection = sorted(sites), protection or Protection.asked_by(run.spec)
        self._run, self._prefix, self._staged, self._steps = run, prefix, staged, StepStore(run)
        self.artifacts, self._rounds = ArtifactStore(self._steps.kept), RoundRunner(run)
        self.run_id = run.id
        run.sites.update(self.sites)

    @property
    def can_mask(self) -> bool:
        return self._run.spec.privacy.threshold_among(len(self.sites)) <= len(self.sites) <= MAX_SECAGG_SITES

    def masks(self, task: Task[Any]) -> bool:
        return self.protection.masks(task, self.can_mask)

    def under(self, protection: Protection) -> Federation:
        return JournalledFederation(self._run, self.sites, self._prefix, self._staged, protection)

    def among(self, sites: Iterable[str]) -> Federation:
        return JournalledFederation(self._run, sites, self._prefix, self._staged, self.protection)

    def within(self, key: str) -> Federation:
        return JournalledFederation(self._run, self.sites, f"{self._prefix}{key}.", self._staged, self.protection)

    def recalling(self, staged: Mapping[str, str], *kept: Mapping[str, str]) -> Federation:
        return JournalledFederation(self._run, self.sites, self._prefix, [staged, *kept], self.protection)

    def sampled(self, preferences: Mapping[str, float] | None = None) -> Federation:
        return self.among(self._shuffled(preferences)[: self._run.spec.participation.sample_size(len(self.sites))])

    def panel(self) -> Federation:
        seed, size = self._run.spec.seed, self._run.spec.participation.validators
        return self.among(sorted(self.sites, key=lambda site: seeded(seed, "panel", site).random())[:size])

    def hold_to(self, data_seals: Mapping[str, str]) -> None:
        self._run.data_seals |= data_seals

    def keep_splits(self, earlier: EarlierSplits) -> None:
        self._run.earlier_splits = earlier

    def split_by(self, fold: Fold | None) -> None:
        self._run.fold = fold

    def read_afresh(self, check: int) -> None:
        self._run.check = check

    async def rest_until(self, when: float) -> None:
        self._run.is_resting, self._run.is_replaying = True, False
        await asyncio.sleep(when - time.time())
        self._run.is_resting = False

    async def publish(self, key: str, event: Event) -> None:
        if await Events(self._run.hub.js, self._run.id).publish(key, event):
            self._run.on_event(event)

    def announce(self, stage: str, done: int = 0, total: int = 1, title: str | None = None) -> None:
        self._run.stage = Stage(stage, done, total, title)

    def set_status_line(self, line: str) -> None:
        self._run.status_line = line

    def plot(self, number: int, scalars: dict[str, float]) -> None:
        self._run.plotted = Plotted(round=number, scalars=scalars)

    def mark_checks_passed(self) -> None:
        self._run.checks_passed = True
        TORCH_PROCESS.dismiss()

    async def gathered(self) -> Federation:
        return self.among(await self.once("sites", list[str], lambda: wait_for_sites(self._run)))

    async def newcomers(self, key: str, known: Iterable[str]) -> Federation:
        async def look() -> list[str]:
            unknown = set(self._run.candidates()) - set(known)
            return sorted(site for site in unknown if not self._run.is_out_of_reach(site))

        return self.among(await self.once(key, list[str], look))

    async def within_reach(self, key: str) -> Federation:
        async def look() -> list[str]:
            offering = self._run.presence.offering(self._run.spec.dataset)
            return [site for site in self.sites if site in offering and not self._run.is_out_of_reach(site)]

        return self.among(await self.once(key, list[str], look))

    async def awaiting_approval(self, key: str) -> list[str]:
        return await self.once(key, list[str], lambda: wait_for_approvals(self._run, self.sites))

    async def once(self, key: str, kind: type[T], decide: Callable[[], Awaitable[T]]) -> T:
        if committed := await self._steps.journal.read(self._prefix + key):
            return await self._steps.result(kind, committed)
        return (await self._steps.commit(self._prefix + key, kind, await decide()))[0]

    async def compute(self, key: str, kind: type[T], work: Callable[[], T]) -> T:
        return await self.once(key, kind, lambda: TORCH_PROCESS.do(work))

    async def compute_with_torch(self, key: str, kind: type[T], work: Callable[..., T], *arguments: object) -> T:
        return await self.once(key, kind, lambda: TORCH_PROCESS.do_apart(partial(work, *arguments)))

    async def sum(self, key: str, task: Task[R], wait_for: WaitFor = "quorum") -> R:
        return await self._sum(key, task, wait_for, needs_all=False)

    async def sum_of_all(self, key: str, task: Task[R]) -> R | None:
        total = await self._sum(key, task, "quorum", needs_all=True)
        return total if (await self.participation(key)).counted == self.sites else None

    async def _sum(self, key: str, task: Task[R], wait_for: WaitFor, needs_all: bool) -> R:
        zero, privacy = _zero_of(task), self._run.spec.privacy
        if self.masks(task):
            check_fit_for_a_secure_sum(self.sites, privacy, f"answer step {self._prefix}{key}")
            secure = SecureSum(self._run, task, zero, self._call(wait_for), needs_all)
            total, self._run.secure_sum_steps[self._prefix + key] = await secure.total(self._prefix + key)
            return total

        async def add(replies: AsyncIterator[tuple[str, R]]) -> R:
            running = Sum(zero)
            async for _, reply in replies:
                running.add(reply)
            return running.total()

        return await self._with_noise(key, task, await self.combine(key, task, task.reply_type(), add, wait_for))

    async def collect(self, key: str, task: Task[R], wait_for: WaitFor = "quorum") -> dict[str, R]:
        self._check_may_be_unmasked(task)
        return (await self._rounds.collect(self._prefix + key, task, self._call(wait_for)))[0]

    async def itemise(self, key: str, task: Task[R], wait_for: WaitFor = "quorum") -> tuple[R, dict[str, R] | None]:
        if self.protection.requires_mask(task):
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
        self._check_may_be_unmasked(task)
        buffer = Buffer(self._run, size, cap, keeps_replies)
        return await buffer.flush(self._prefix + key, task, self._shuffled(), pending, weigh)

    async def withdraw(self, pending: Pending) -> None:
        await close_waves(self._run, pending.waves)

    async def participation(self, key: str) -> Participation:
        committed = await self._steps.journal.read(self._step(key))
        assert committed, f"{key} has not closed"
        assert committed.entry.attendance, f"{key} is not a round"
        return committed.entry.attendance

    async def staged_in(self, key: str) -> dict[str, str]:
        return dict.fromkeys((await self.participation(key)).counted, self._step(key))

    async def participation_by_step(self) -> dict[str, Participation]:
        return {key: c.entry.attendance async for key, c in self._steps.journal.entries() if c.entry.attendance}

    async def loop(
        self,
        key: str,
        start: State,
        step: Callable[[Federation, State], Awaitable[State]],
        until: Callable[[State], bool],
        done: int = 0,
    ) -> State:
        full_key, steps = self._prefix + key, self._steps
        last = await steps.journal.read(full_key)
        state = await steps.result(type(start), last) if last else start
        while True:
            passes = last.entry.passes if last else done
            if last:  # a replay jumps to the last state, so the finished pass's steps and the state before it can go
                await steps.kept.drop(f"{full_key}.{passes}.>")
                await steps.kept.drop(f"{full_key}.after-{passes - 1}")
            if until(state):
                return state
            state = await step(self.within(f"{key}.{passes + 1}"), state)
            ref = await steps.kept.put(f"{full_key}.after-{passes + 1}", await encoded(state))
            last = await steps.journal.commit(full_key, entry := Entry(result=ref, passes=passes + 1), after=last)
            if last.entry != entry:
                state = await steps.result(type(start), last)

    async def combine(
        self, key: str, task: Task[Any], kind: type[T], combine: Combine[T], wait_for: WaitFor = "quorum"
    ) -> T:
        self._check_may_be_unmasked(task)
        return (await self._rounds.ask(self._prefix + key, task, self._call(wait_for), kind, combine))[0]

    def _call(self, wait_for: WaitFor) -> Call:
        run, asked = self._run, len(self.sites)
        quorum = min(run.spec.participation.quorum or asked, asked) if wait_for == "quorum" else 0
        return Call(self.sites, quorum, self.sites if wait_for == "those present" else run.absent, self._staged)

    def _check_may_be_unmasked(self, task: Task[Any]) -> None:
        if self.protection.requires_mask(task) and not task.allow_unmasked:
            raise InputError(f"{task.task_name} needs each site's reply, which privacy.secureAggregation hides.")

    async def _with_noise(self, key: str, task: Task[R], total: R) -> R:
        """Site-level differential privacy: Gaussian noise on the sum. It is a step, so a replay draws no new noise."""
        if (noise := task.noise_asked()) is None or noise.level != "site":
            return total
        return await self.compute(f"{key}.noise", type(total), lambda: noised(total, noise.std))

    def _step(self, key: str) -> str:
        """The full key of the step that records a round's sites. A secure sum may have used another than its own."""
        return self._run.secure_sum_steps.get(self._prefix + key, self._prefix + key)

    def _shuffled(self, preferences: Mapping[str, float] | None = None) -> list[str]:
        random = seeded(self._run.spec.seed, self._prefix)
        if preferences:  # the Gumbel-max trick: each next site is drawn in proportion to exp(its preference)
            return sorted(self.sites, key=lambda site: -preferences.get(site, 0) - random.gumbel())
        return [self.sites[index] for index in random.permutation(len(self.sites))]


def _zero_of(task: Task[R]) -> R:
    if (zero := task.zero()) is None:
        raise TypeError(f"{task.task_name} cannot be summed, as it declares no zero().")
    return zero
