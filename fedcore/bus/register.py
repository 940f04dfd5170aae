"""The register of the sites and submitters that may log in, and of how far each broker node has applied it.

Its records are JSON with a format of their own, as credentials must outlast any change of the protocol.
"""

from collections.abc import AsyncIterator
from datetime import datetime
from typing import Literal, NamedTuple, TypeVar

from pydantic import ValidationError

from fedcore.bus import subjects
from fedcore.bus.jetstream import JetStream, Stored
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Value

Role = Literal["site", "submitter"]
R = TypeVar("R", bound=Value)

SUBMITTER_GIGABYTES = 8.0
SUBMITTER_FIELDS = {"role", "key", "is_read_only", "gigabytes"}


class Member(Value):
    """A site or a submitter."""

    format: Literal[1] = 1
    name: str
    password_hash: str | None  # bcrypt, or None once the member is revoked
    since: datetime  # when it was added or revoked
    role: Role = "site"
    key: str | None = None  # a submitter's public key
    is_read_only: bool = False  # whether a submitter may only read the runs that are shared with them
    gigabytes: float = SUBMITTER_GIGABYTES  # the quota for a submitter's uploads and results


class Entry(NamedTuple):
    sequence: int
    member: Member


class Endpoint(Value):
    url: str
    authority: str | None


class BrokerNode(Value):
    """One node of the broker, as its doorkeeper reports it."""

    format: Literal[1] = 1
    name: str
    url: str  # by which sites reach the hub
    authority: str | None
    web: Endpoint | None = None  # over a WebSocket
    own_sites: list[str] = []  # noqa: RUF012  (the sites of "fedcore hub run --site", which need no entry)
    applied: int = 0  # the sequence of the last entry that is in force there


class Register:
    def __init__(self, js: JetStream) -> None:
        self._js = js

    async def entries(self) -> AsyncIterator[Entry]:
        """Yields each member's latest entry, oldest first."""
        async for stored in self._js.each(subjects.SITES, subjects.EVERY_MEMBER):
            yield Entry(stored.sequence, parse(Member, stored))

    async def entry(self, name: str, role: Role = "site") -> Entry | None:
        stored = await self._js.last(subjects.SITES, subjects.member(name, role))
        return Entry(stored.sequence, parse(Member, stored)) if stored else None

    async def enter(self, member: Member, after: Entry | None) -> Entry | None:
        """Replaces the member's entry if it is still `after`. Returns the stored one, which may be another's."""
        content = member.model_dump_json(exclude=SUBMITTER_FIELDS if member.role == "site" else None).encode()
        await self._js.put(subjects.member(member.name, member.role), content, after.sequence if after else 0)
        return await self.entry(member.name, member.role)

    async def nodes(self) -> list[BrokerNode]:
        reports = self._js.each(subjects.SITES, subjects.EVERY_NODE)
        return list({stored.subject: parse(BrokerNode, stored) async for stored in reports}.values())

    async def report(self, node: BrokerNode) -> None:
        content = node.model_dump_json(exclude=None if node.web else {"web"}).encode()
        await self._js.put(subjects.broker_node(node.name), content)


def parse(kind: type[R], stored: Stored) -> R:
    """Parses one of the register's records."""
    try:
        return kind.model_validate_json(stored.content)
    except ValidationError:
        raise FedcoreError("The hub's register of sites was written by a newer fedcore. Upgrade fedcore.") from None
