"""Removes what a closed step's own clean-up missed: late replies, and the last writes of a replaced coordinator.

It deletes only what a journal entry proves to be unwanted, so it needs no lease, and any replica may do it at any time.
"""

import asyncio
from contextlib import suppress

import structlog

from fedcore.bus import subjects
from fedcore.bus.codec import MalformedError
from fedcore.bus.hub import Hub
from fedcore.bus.journal import Journal
from fedcore.bus.streams import Stash, stashes
from fedcore.hub.ending import END, RESULTS

SWEEP_EVERY = 10.0

log = structlog.get_logger()


async def keep_sweeping(hub: Hub) -> None:
    while True:
        await asyncio.sleep(SWEEP_EVERY)
        await sweep(hub)


async def sweep(hub: Hub, only: str | None = None) -> None:
    async for stash in stashes(hub.link):
        with suppress(MalformedError):  # a journal of another version, which its own coordinator will sweep
            if only in (None, stash.run) and await _is_unwanted(hub.journal(stash.run), stash):
                await hub.link.purge(stash.stream, stash.subjects)


async def _is_unwanted(journal: Journal, stash: Stash) -> bool:
    if stash.stream == subjects.KEPT:
        is_pinned = stash.scope in (END, RESULTS)
        return not is_pinned and (await journal.read(END) is not None or await _is_superseded(journal, stash.scope))
    closed = await journal.read(stash.scope)
    if closed and closed.entry.attendance and stash.site in closed.entry.attendance.missing:
        reason = "It came after its step had closed."
        log.warning("rejected a reply", run=stash.run, site=stash.site, step=stash.scope, reason=reason)
    return (closed or await journal.read(END)) is not None


async def _is_superseded(journal: Journal, scope: str) -> bool:
    """A loop's commit supersedes its earlier states, `KEY.after-N`, and the steps within its passes, `KEY.N.STEP`."""
    parts = scope.split(".")
    for depth, part in enumerate(parts[1:], 1):
        number = part.removeprefix("after-")
        if number.isdecimal() and (loop := await journal.read(".".join(parts[:depth]))):
            newest_unwanted = loop.entry.passes if number == part else loop.entry.passes - 1
            if int(number) <= newest_unwanted:
                return True
    return False
