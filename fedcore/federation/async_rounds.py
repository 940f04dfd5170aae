"""Buffered asynchronous rounds, as in FedBuff. A task may outlive its round, and each flush takes the next few replies.

The tasks that one flush sends are a wave. They share one broadcast, which stays until the last of them has ended.
A site has one task at a time.
"""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import structlog

from fedcore.bus.journal import Participation
from fedcore.federation.rounds import Round
from fedcore.federation.run import Run
from fedcore.federation.steps import StepStore
from fedcore.protocol.federation import Flushed, Pending, Wave
from fedcore.protocol.sums import Sum
from fedcore.protocol.tasks import R, Task

log = structlog.get_logger()


class Buffer:
    """FedBuff's buffer. A flush takes `size` replies, and withdraws a task that would be over `cap` versions stale."""

    def __init__(self, run: Run, size: int, cap: int, keeps_replies: bool) -> None:
        self._run, self._steps, self._size, self._cap = run, StepStore(run), size, cap
        self._keeps_replies = keeps_replies

    async def flush(
        self, key: str, task: Task[R], shuffled: list[str], pending: Pending, weigh: Callable[[R, int], float]
    ) -> Flushed[R]:
        run, steps, wave_key = self._run, self._steps, f"{key}.sent"
        busy, concurrency = _by_site(pending.waves), run.spec.participation.sample_size(len(shuffled))
        idle = sorted((site for site in shuffled if site not in busy), key=run.presence.is_away)
        idle = idle[: concurrency - len(busy)]
        size = min(self._size, concurrency)
        opened = await steps.open(wave_key, task, sorted(idle), size, min(run.spec.participation.quorum or size, size))
        assignment = await steps.broadcast(wave_key, task, opened)
        waves = [*pending.waves, Wave(version=pending.version, assignment=assignment, sites=opened.terms.sites)]
        wave_of, zero = _by_site(waves), task.zero()
        assert zero is not None, "a buffered task declares its zero()"

        async def add(replies: AsyncIterator[tuple[str, R]]) -> tuple[R, dict[str, R]]:
            running, kept = Sum(zero), {}
            async for site, reply in replies:
                running.add(reply, weigh(reply, pending.version - wave_of[site].version))
                if self._keeps_replies:
                    kept[site] = reply
            return running.total(), kept

        kind: Any = Flushed[task.reply_type()]  # type: ignore[misc]
        tasks = {site: wave.assignment for site, wave in sorted(wave_of.items())}
        if not await steps.journal.read(key) and (held := await Round(run, key, task, opened.terms, tasks).hold(add)):
            (total, replies), (participation, left) = held[0], self._settle(held[1], waves, pending.version)
            await steps.commit(key, kind, kind(total=total, replies=replies, pending=left), participation)
            log.info("closed a round", step=key, **participation.model_dump(exclude_defaults=True))

        committed = await steps.journal.read(key)
        assert committed
        assert committed.entry.attendance
        flushed = await steps.result(kind, committed)
        run.note(task.task_name, committed.entry.attendance)
        run.still_open = [wave.assignment.order for wave in flushed.pending.waves]
        for site in wave_of.keys() - _by_site(flushed.pending.waves).keys():
            await run.hub.withdraw(site, tasks[site])
            await run.hub.uploads(site, run.id).drop(tasks[site].step)
        await close_waves(run, (wave for wave in waves if wave.assignment.order not in run.still_open))
        return flushed

    def _settle(self, closed: Participation, waves: list[Wave], version: int) -> tuple[Participation, Pending]:
        """Returns who took part and what is still pending. A busy site is missing only once its task is too stale."""
        wave_of, answered = _by_site(waves), {*closed.counted, *closed.rejected}
        stale = [site for site, wave in wave_of.items() if version - wave.version >= self._cap and site not in answered]
        too_old = f"Its task was withdrawn, as its update would be more than {self._cap} versions stale."
        participation = Participation(
            counted=closed.counted,
            missing={site: f"{too_old} {closed.missing.get(site, '')}".strip() for site in sorted(stale)},
            rejected=closed.rejected,
            staleness={site: version - wave_of[site].version for site in closed.counted},
            setbacks=closed.setbacks,
        )
        ended = {*answered, *stale}
        left = (wave.model_copy(update={"sites": [s for s in wave.sites if s not in ended]}) for wave in waves)
        return participation, Pending(version=version + 1, waves=[wave for wave in left if wave.sites])


async def close_waves(run: Run, waves: Iterable[Wave]) -> None:
    """Journals the end of each wave, tells its sites, and deletes its tasks and its broadcast."""
    steps = StepStore(run)
    for wave in waves:
        step, order = wave.assignment.step, wave.assignment.order
        _, committed = await steps.commit(step, type(None), None)
        run.still_open = [other for other in run.still_open if other != order]
        await steps.tell_sites(committed)
        await run.hub.clear(run.id, step, wave.sites)


def _by_site(waves: Iterable[Wave]) -> dict[str, Wave]:
    return {site: wave for wave in waves for site in wave.sites}
