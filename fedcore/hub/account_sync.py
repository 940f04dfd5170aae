"""Keeps one node's accounts in step with the register, so that sites, submitters and runs come and go while it runs.

It also serves the gateway for submitters, which is thus up whenever the broker is, with or without a coordinator.
"""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import structlog

from fedcore.bus import subjects
from fedcore.bus.accounts import accounts_of, site_user, witness_account
from fedcore.bus.codec import unpack
from fedcore.bus.connection import Login
from fedcore.bus.jetstream import JetStream, connect
from fedcore.bus.messages import ENDED, Notice
from fedcore.bus.ownership import Grants, Participants
from fedcore.bus.register import BrokerNode, Member, Register, parse
from fedcore.core import prometheus
from fedcore.core.aio import alongside, first_of
from fedcore.core.errors import FedcoreError
from fedcore.hub.gateway import Gateway
from fedcore.hub.migrations import assign_owners

TICK = 0.1
# Seconds that a node is given to read its configuration. To ask too early would only make it start again.
READ_WITHIN, READ_PER_ACCOUNT = 0.3, 0.002

Accounts = dict[str, Any]
Reconfigure = Callable[[Accounts], None]  # writes the accounts, and tells the node to read them
# Gives the logins of the hub's own sites. It is told whether the register names anyone else, before they are let in.
OwnSites = Callable[[bool], Mapping[str, Login]]

log = structlog.get_logger()


class AccountSync:
    def __init__(
        self, login: Login, door: BrokerNode, own_sites: Mapping[str, Login], reconfigure: Reconfigure
    ) -> None:
        """`login` is the hub's, with the URL of this node alone."""
        self._login, self._door, self._own_sites, self._reconfigure = login, door, own_sites, reconfigure
        self._in_force: Accounts = {}
        self.has_caught_up = asyncio.Event()

    async def serve(self, own_sites: OwnSites | None = None) -> NoReturn:
        """The broker may come back with an older store, so after each new connection the register is read again."""
        async with connect(self._login) as link:
            while True:
                await link.connection.until_up()
                await first_of(self._follow(link, own_sites), link.connection.until_lost())

    async def _follow(self, link: JetStream, own_sites: OwnSites | None) -> NoReturn:
        members, runs, read_through, applied = dict[str, Member](), dict[str, Participants](), 0, None
        async with alongside(self._serve_submitters(link)):
            while True:
                latest = applied or 0
                async for stored in link.each(subjects.SITES, subjects.EVERY_REGISTER_ENTRY, read_through):
                    read_through = stored.sequence
                    if stored.subject.startswith(subjects.member("")):
                        members[stored.subject], latest = parse(Member, stored), read_through
                    elif stored.subject.startswith(subjects.participants("")):
                        runs[stored.subject], latest = parse(Participants, stored), read_through
                if latest != applied:
                    if own_sites:
                        self._own_sites = own_sites(any(map(self._is_outsider, members.values())))
                    runs = {subject: run for subject, run in runs.items() if not await _retire_if_ended(link, run)}
                    await self._apply(list(members.values()), list(runs.values()))
                    self.has_caught_up.set()
                    await self._report(link, applied := latest)
                await asyncio.sleep(TICK)

    async def _serve_submitters(self, link: JetStream) -> NoReturn:
        await assign_owners(link)
        await Gateway(link).serve()

    async def _report(self, link: JetStream, applied: int) -> None:
        await Register(link).report(self._door.model_copy(update={"applied": applied}))

    def _is_outsider(self, member: Member) -> bool:
        """A revoked one counts too, as their runs go on. One of the hub's own sites has an entry only once revoked."""
        return member.role == "submitter" or member.name not in self._own_sites or member.password_hash is not None

    async def _apply(self, members: list[Member], runs: list[Participants]) -> None:
        sites = dict(self._own_sites)
        for site in (member for member in members if member.role == "site"):
            if site.password_hash:
                sites[site.name] = Login(url=self._login.url, user=site_user(site.name), password=site.password_hash)
            else:
                sites.pop(site.name, None)
        submitters = [member for member in members if member.role == "submitter" and member.password_hash]
        if (accounts := accounts_of(self._login, sites, submitters, runs)) == self._in_force:
            return
        # A new account's imports work only after a second reading. Each reading drops the logins that are under way.
        readings, self._in_force = 1 if accounts.keys() <= self._in_force.keys() else 2, {}
        for _ in range(readings):
            await self._have_the_node_read(accounts)
        self._in_force = accounts
        prometheus.SITES_ADMITTED.set(len(sites))
        log.info("the broker has its accounts", sites=len(sites), runs=len(runs))

    async def _have_the_node_read(self, accounts: Accounts) -> None:
        """A node does not say whether it took its new configuration, so that holds a login to try it with."""
        witness = self._login.model_copy(update={"user": "witness", "password": secrets.token_hex(24)})
        tries = 1
        while not await self._is_taken(accounts | witness_account(witness), witness):
            if (tries := tries + 1).bit_count() == 1 and tries > 2:  # ever more rarely
                log.warning("the broker has not taken its accounts; see its log", tries=tries)

    async def _is_taken(self, accounts: Accounts, witness: Login) -> bool:
        self._reconfigure(accounts)
        await asyncio.sleep(READ_WITHIN + READ_PER_ACCOUNT * len(accounts))
        try:
            async with connect(witness, is_patient=False):
                return True
        except FedcoreError:
            return False


async def _retire_if_ended(link: JetStream, run: Participants) -> bool:
    """Whether the run's grants can go. That waits until the node must read its accounts anyway."""
    link = link.with_patience(False)  # a full store must not hold up a revocation
    try:
        notice = await link.last(subjects.NOTICES, subjects.notice(run.run))
        if notice is None or unpack(Notice, notice.content).closed_through != ENDED:
            return False
        await Grants(link).retire(run)
    except FedcoreError as error:
        log.warning("keeps the grants of a run that may have ended", run=run.run, reason=str(error))
        return False
    return True
