"""Adds, lists and revokes a hub's sites and submitters."""

import asyncio
import secrets
import time
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import bcrypt

from fedcore.bus.accounts import user_of
from fedcore.bus.connection import Login
from fedcore.bus.hub_side import HubSide
from fedcore.bus.jetstream import JetStream
from fedcore.bus.messages import SiteStatus
from fedcore.bus.register import BrokerNode, Endpoint, Entry, Member, Register, Role
from fedcore.core.errors import FedcoreError, InputError, listing, suggestion
from fedcore.federation.presence import ROLL_CALL

CONFIRM_WITHIN = 20.0  # seconds
HASH_COST = 4  # bcrypt's minimum: 192 random bits need no stretching, and the broker pays it at every login


class Listed(NamedTuple):
    name: str
    state: Literal["Connected", "Away", "Revoked"]
    since: datetime | None  # when it was added or revoked; None for a site of "fedcore hub run --site"
    datasets: list[str]
    version: str | None = None
    note: str | None = None  # its trouble, such as another protocol, or a second process under its login


class Membership:
    def __init__(self, js: JetStream, role: Role = "site") -> None:
        self._js, self._register, self._role = js, Register(js), role

    async def endpoints(self) -> tuple[Endpoint, Endpoint | None]:
        """Returns the broker's direct endpoint, and its WebSocket endpoint if it has one."""
        node = (await self._nodes())[-1]
        return Endpoint(url=node.url, authority=node.authority), node.web

    async def credentials_for(self, name: str, by_websocket: bool = False) -> tuple[Login, Entry | None]:
        """Makes new credentials. They do not work until `admit` is called, so that they can be saved first."""
        (direct, web), earlier = await self.endpoints(), await self._register.entry(name, self._role)
        has_credentials = earlier.member.password_hash if earlier else name in await self._own()
        if has_credentials:
            raise InputError(
                f'The hub already has a {self._role} "{name}". To give it new credentials, revoke it first.'
            )
        if (endpoint := web if by_websocket else direct) is None:
            raise InputError(
                'The hub has no wss:// address. Give "fedcore hub run" --websocket, or its chart an ingress.'
            )
        return Login(**dict(endpoint), user=user_of(name, self._role), password=secrets.token_hex(24)), earlier

    async def admit(self, name: str, login: Login, after: Entry | None, **submitter_fields: Any) -> Entry:
        """Registers a member. A submitter has a `key`, and may have the other fields of `Member` that limit one."""
        password_hash = bcrypt.hashpw(login.password.encode(), bcrypt.gensalt(HASH_COST)).decode()
        return await self._enter(name, password_hash, after, **submitter_fields)

    async def revoke(self, name: str) -> Entry:
        if name not in (known := await self._everyone()):
            hint = suggestion(name, known) if known else "It has none yet."
            raise InputError(f'The hub has no {self._role} "{name}". {hint}')
        earlier = await self._register.entry(name, self._role)
        return earlier if earlier and not earlier.member.password_hash else await self._enter(name, None, earlier)

    async def cut_off(self, name: str) -> None:
        """Revokes a member, and waits until every broker node refuses it."""
        await self.until_in_force(await self.revoke(name))

    async def until_in_force(self, entry: Entry) -> None:
        deadline = time.monotonic() + CONFIRM_WITHIN
        while behind := [node.name for node in await self._nodes() if node.applied < entry.sequence]:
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

        await HubSide(self._js).listen_to_sites(hear)
        await asyncio.sleep(ROLL_CALL)
        members, found = await self._everyone(), []
        for name in sorted(members.keys() | heard.keys()):
            member, status = members.get(name), heard.get(name)
            since = member.since if member else None
            if status:  # whatever the register says, so that a revocation that is not in force shows
                found.append(Listed(name, "Connected", since, status.datasets, status.version, _note(status)))
            else:
                found.append(Listed(name, "Revoked" if member and not member.password_hash else "Away", since, []))
        return found

    async def _enter(self, name: str, password_hash: str | None, after: Entry | None, **fields: Any) -> Entry:
        member = Member(name=name, password_hash=password_hash, since=datetime.now(UTC), role=self._role, **fields)
        entry = await self._register.enter(member, after)
        if entry is None or entry.member != member:
            raise InputError(f'Someone else has just changed "{name}". See "fedcore {self._role} list".')
        return entry

    async def _everyone(self) -> dict[str, Member | None]:
        members = {e.member.name: e.member async for e in self._register.entries() if e.member.role == self._role}
        return dict.fromkeys(await self._own()) | members

    async def _own(self) -> list[str]:
        return (await self._nodes())[-1].own_sites if self._role == "site" else []

    async def _nodes(self) -> list[BrokerNode]:
        """Returns the broker's nodes, the latest report last. It waits for a doorkeeper that has just started."""
        deadline = time.monotonic() + CONFIRM_WITHIN
        while not (nodes := await self._register.nodes()):
            if time.monotonic() > deadline:
                raise FedcoreError(
                    "The hub's broker has no doorkeeper, so it cannot change its sites. Start fedcore-doorkeeper."
                )
            await asyncio.sleep(0.1)
        return nodes


def _note(status: SiteStatus) -> str | None:
    notes = [status.trouble] if status.trouble else []
    if status.refused_another_at is not None:
        when = datetime.fromtimestamp(status.refused_another_at, UTC)
        notes.append(f"A second process under its login was refused at {when:%Y-%m-%d %H:%M:%S} UTC.")
    return " ".join(notes) or None
