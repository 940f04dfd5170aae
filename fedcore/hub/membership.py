"""Adding, listing and revoking a hub's sites."""

import asyncio
import secrets
import time
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import bcrypt

from fedcore.bus.accounts import site_user
from fedcore.bus.connection import Login
from fedcore.bus.hub import Hub
from fedcore.bus.link import Link
from fedcore.bus.messages import SiteStatus
from fedcore.bus.register import Door, Entry, Member, Register
from fedcore.errors import FedcoreError, InputError, listing, suggestion
from fedcore.federation.presence import ROLL_CALL

CONFIRM_WITHIN = 20.0  # seconds
HASH_COST = 4  # bcrypt's least: 192 random bits need no stretching, and the broker pays it at every login


class Listed(NamedTuple):
    name: str
    state: Literal["Connected", "Away", "Revoked"]
    since: datetime | None  # when it was added or revoked; None for a site of "fedcore hub run --site"
    datasets: list[str]


class Membership:
    def __init__(self, link: Link) -> None:
        self._link, self._register = link, Register(link)

    async def credentials_for(self, name: str) -> tuple[Login, Entry | None]:
        """They are of no use until they are admitted, so that they can be saved first."""
        doors, earlier = await self._doors(), await self._register.entry(name)
        if earlier.member.password_hash if earlier else name in doors[-1].own_sites:
            raise InputError(f'The hub already has a site "{name}". To give it new credentials, revoke it first.')
        password = secrets.token_hex(24)
        return Login(url=doors[-1].url, user=site_user(name), password=password, authority=doors[-1].authority), earlier

    async def admit(self, name: str, login: Login, after: Entry | None) -> Entry:
        return await self._enter(
            name, bcrypt.hashpw(login.password.encode(), bcrypt.gensalt(HASH_COST)).decode(), after
        )

    async def revoke(self, name: str) -> Entry:
        if name not in (known := await self._everyone()):
            hint = suggestion(name, known) if known else "It has none yet."
            raise InputError(f'The hub has no site "{name}". {hint}')
        earlier = await self._register.entry(name)
        return earlier if earlier and not earlier.member.password_hash else await self._enter(name, None, earlier)

    async def until_in_force(self, entry: Entry) -> None:
        deadline = time.monotonic() + CONFIRM_WITHIN
        while behind := [door.name for door in await self._doors() if door.applied < entry.sequence]:
            if time.monotonic() > deadline:
                raise FedcoreError(
                    f"The change is recorded, but is not yet in force at the broker's node {listing(behind)}. "
                    "It will be once that node's doorkeeper runs: see its log."
                )
            await asyncio.sleep(0.1)

    async def sites(self) -> list[Listed]:
        heard: dict[str, SiteStatus] = {}

        async def hear(status: SiteStatus) -> None:
            heard[status.site] = status

        await Hub(self._link).listen_to_sites(hear)
        await asyncio.sleep(ROLL_CALL)
        members, found = await self._everyone(), []
        for name in sorted(members.keys() | heard.keys()):
            member, status = members.get(name), heard.get(name)
            since = member.since if member else None
            if status:  # whatever the register says, so that a revocation that is not in force shows
                found.append(Listed(name, "Connected", since, status.datasets))
            else:
                found.append(Listed(name, "Revoked" if member and not member.password_hash else "Away", since, []))
        return found

    async def _enter(self, name: str, password_hash: str | None, after: Entry | None) -> Entry:
        member = Member(name=name, password_hash=password_hash, since=datetime.now(UTC))
        entry = await self._register.enter(member, after)
        if entry is None or entry.member != member:
            raise InputError(f'Someone else has just changed the site "{name}". See "fedcore site list".')
        return entry

    async def _everyone(self) -> dict[str, Member | None]:
        own = dict.fromkeys((await self._doors())[-1].own_sites)
        return own | {entry.member.name: entry.member async for entry in self._register.entries()}

    async def _doors(self) -> list[Door]:
        """The last has the latest news."""
        if doors := await self._register.doors():
            return doors
        raise FedcoreError(
            "The hub's broker has no doorkeeper, so it cannot change its sites. Start fedcore-doorkeeper."
        )
