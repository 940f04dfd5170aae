"""Frees the share of the store that a revoked site had reserved for its uploads, and restores it if it comes back."""

import asyncio
import time
from typing import NoReturn

import structlog

from fedcore.bus import subjects
from fedcore.bus.hub import Hub
from fedcore.bus.register import Register
from fedcore.bus.streams import Streams
from fedcore.errors import FedcoreError

TICK = 1.0
REPEAT_EVERY = 30.0  # seconds. It mends what failed, and what a rival with older news of the register has done.

log = structlog.get_logger()


async def keep_reservations(hub: Hub, streams: Streams) -> NoReturn:
    followed, due = None, 0.0
    while True:
        latest = await hub.link.last(subjects.SITES, subjects.EVERY_MEMBER)
        if latest != followed or time.monotonic() > due:
            followed, due = latest, time.monotonic() + REPEAT_EVERY
            try:
                await _follow(Register(hub.link), streams)
            except FedcoreError as error:
                log.error("cannot read the register", reason=str(error))
        await asyncio.sleep(TICK)


async def _follow(register: Register, streams: Streams) -> None:
    """The revoked come first, as the others may need their room."""
    sites = [entry.member async for entry in register.entries() if entry.member.role == "site"]
    for site in sorted(sites, key=lambda site: site.password_hash is not None):
        try:
            await streams.reserve(site.name, is_revoked=site.password_hash is None)
        except FedcoreError as error:
            log.warning("cannot change a site's share of the store", site=site.name, reason=str(error))
