"""The end of a run, and the garbage collection of the broker's store.

Success and cancellation write the same journal key, so exactly one of them happens. A sweep removes what a closed
step's own clean-up missed: late replies, and the last writes of a replaced coordinator. It deletes only what a journal
entry proves to be unwanted, so it needs no lease, and any replica may do it at any time.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NoReturn

import structlog

from fedcore.bus import subjects
from fedcore.bus.blobs import BlobRef
from fedcore.bus.codec import MalformedError, decode, encode, unpack
from fedcore.bus.hub_side import HubSide
from fedcore.bus.journal import Committed, Entry, Journal
from fedcore.bus.messages import ENDED, Notice, Proposal, RunStatus
from fedcore.bus.register import Register
from fedcore.bus.runs import Runs
from fedcore.bus.streams import StoredStep, Streams, stored_steps
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Value

END, RESULTS = "end", "results"  # the scopes that outlast the run
SWEEP_EVERY = 10.0
TICK = 1.0
REPEAT_EVERY = 30.0  # seconds. A repeat corrects failures, and the writes of a replica with a stale register.

log = structlog.get_logger()


class Ending(Value):
    results: BlobRef | None  # None if the run was cancelled


async def end(bus: HubSide, run: str, results: BlobRef | None) -> Ending:
    """Ends a run, as cancelled if it has no `results`. Returns the committed ending, which may be an earlier one."""
    entry = Entry(result=await bus.kept(run).put(END, encode(Ending(results=results))))
    return await _announced(bus, run, await bus.journal(run).commit(END, entry))


async def ending_of(bus: HubSide, run: str) -> Ending | None:
    """Returns the run's ending if it has one. It tells the sites again, as whoever ended it may have died first."""
    committed = await bus.journal(run).read(END)
    return await _announced(bus, run, committed) if committed else None


async def drop_blobs(bus: HubSide, run: str, but: tuple[str, ...] = ()) -> bool:
    """Deletes a run's tasks and blobs, except the scopes in `but`. Returns whether there were any."""
    found = [step async for step in stored_steps(bus.js) if step.run == run and step.scope not in but]
    for step in found:
        await bus.js.purge(step.stream, step.subjects)
    return bool(found)


async def lost_runs(hub: HubSide) -> AsyncIterator[tuple[Proposal, RunStatus]]:
    """Yields the runs whose requests a damaged store has dropped, unless their names have been taken again.

    Such a run has a status and no request. So do two kinds that are not lost: a cancelled run whose name has been
    reused, and a run that is being deleted.
    """
    js, runs = hub.js, Runs(hub.js)
    reported = {subject.removeprefix(subjects.run_status("")) for subject in await js.subjects(subjects.STATUSES)}
    for run in sorted(reported - {requested.request.id async for requested in runs.requests()}):
        with suppress(MalformedError):  # a run of another version
            if stored := await js.last(subjects.NOTICES, subjects.proposal(run)):
                proposal = unpack(Proposal, stored.content)
                if await js.last(subjects.REQUESTS, subjects.request(proposal.name)):
                    continue
                sequence, status = await runs.status(run)
                is_deleted = not sequence or (
                    status.results and not await js.first(subjects.KEPT, f"{subjects.kept(run)}.>")
                )
                if status.state != "Cancelled" and not is_deleted:
                    yield proposal, status


async def keep_sweeping(bus: HubSide) -> None:
    while True:
        await asyncio.sleep(SWEEP_EVERY)
        await sweep(bus)


async def sweep(bus: HubSide, only: str | None = None) -> None:
    """Deletes the tasks and blobs that the journal shows to be unwanted, of every run or `only` of one."""
    async for step in stored_steps(bus.js):
        with suppress(MalformedError):  # a journal of another version, which its own coordinator will sweep
            if only in (None, step.run) and await _is_unwanted(bus.journal(step.run), step):
                await bus.js.purge(step.stream, step.subjects)


async def keep_reservations(bus: HubSide, streams: Streams) -> NoReturn:
    """Frees the share of the store that a revoked site had reserved for uploads, and restores it if it returns."""
    followed, due = None, 0.0
    while True:
        latest = await bus.js.last(subjects.SITES, subjects.EVERY_MEMBER)
        if latest != followed or time.monotonic() > due:
            followed, due = latest, time.monotonic() + REPEAT_EVERY
            try:
                await _update_reservations(Register(bus.js), streams)
            except FedcoreError as error:
                log.error("cannot read the register", reason=str(error))
        await asyncio.sleep(TICK)


async def _announced(bus: HubSide, run: str, committed: Committed) -> Ending:
    await bus.post(run, Notice(closed_through=ENDED))
    return decode(Ending, await bus.kept(run).get(committed.entry.result))


async def _is_unwanted(journal: Journal, step: StoredStep) -> bool:
    if step.stream == subjects.KEPT:
        is_pinned = step.scope in (END, RESULTS)
        return not is_pinned and (await journal.read(END) is not None or await _is_superseded(journal, step.scope))
    closed = await journal.read(step.scope)
    if closed and closed.entry.attendance and step.site in closed.entry.attendance.missing:
        reason = "It came after its step had closed."
        log.warning("rejected a reply", run=step.run, site=step.site, step=step.scope, reason=reason)
    return (closed or await journal.read(END)) is not None


async def _is_superseded(journal: Journal, scope: str) -> bool:
    """Whether the scope is a loop's earlier state, `KEY.after-N`, or a step of a finished pass, `KEY.N.STEP`."""
    parts = scope.split(".")
    for depth, part in enumerate(parts[1:], 1):
        number = part.removeprefix("after-")
        if number.isdecimal() and (loop := await journal.read(".".join(parts[:depth]))):
            newest_unwanted = loop.entry.passes if number == part else loop.entry.passes - 1
            if int(number) <= newest_unwanted:
                return True
    return False


async def _update_reservations(register: Register, streams: Streams) -> None:
    """Frees or restores each site's share of the store. Revoked sites come first, as others may need their room."""
    sites = [entry.member async for entry in register.entries() if entry.member.role == "site"]
    for site in sorted(sites, key=lambda site: site.password_hash is not None):
        try:
            await streams.reserve(site.name, is_revoked=site.password_hash is None)
        except FedcoreError as error:
            log.warning("cannot change a site's share of the store", site=site.name, reason=str(error))
